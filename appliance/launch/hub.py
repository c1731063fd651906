"""Finds a model's files, in a folder or on the Hub."""

import errno
import logging
import re
from pathlib import Path

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from appliance.config.errors import StartError, first_line

log = logging.getLogger(__name__)
DESCRIPTION = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")
WEIGHTS = ("model*.safetensors",)
_LEFT_OUT = ["original/*", "onnx/*", "openvino/*", "runs/*"]
_COMMIT = re.compile(r"[0-9a-f]{40}")
_BY_STATUS = {
    401: "the Hub refuses HF_TOKEN: set a valid one",
    402: "the account has used up its downloads: wait, or raise its allowance",
    403: "HF_TOKEN may not read it: give the token access to this and to gated repositories",
    429: "the Hub's rate limit is reached: wait, or set HF_TOKEN",
}


def fetch(name: str, files: tuple[str, ...], revision: str | None, cache: Path | None) -> Path:
    """From the Hub, the folder's name is its commit: the `revision` for more files of it."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise StartError(f"{name} is not a folder: give a model's folder, or a Hub id")
    log.info("Fetching the %s of %s", "description" if files == DESCRIPTION else "weights", name)
    try:
        return download(name, list(files), revision, cache, _LEFT_OUT)
    except HFValidationError:
        raise StartError(f"{name!r} is neither a folder nor a Hub id: check its spelling") from None
    except Exception as error:  # Which error the network raises depends on the client's version.
        raise StartError(
            f"{name} is not a folder and could not be fetched: {explain(error, revision)}"
        ) from None


def fetch_weights(name: str, revision: str | None, cache: Path | None) -> None:
    """Of a draft model or a vision tower, which are often published only as a pickle."""
    if not any(fetch(name, WEIGHTS, revision, cache).glob(WEIGHTS[0])):
        fetch(name, ("pytorch_model.bin",), revision, cache)


def download(
    name: str,
    patterns: list[str],
    revision: str | None,
    cache: Path | None = None,
    ignored: list[str] | None = None,
    needs_newest: bool = False,
) -> Path:
    """We ask the Hub first, since the client would wait for it without end, and after any other
    fault would pass off the cached copy of a branch as the newest."""
    api, silence = HfApi(), None
    try:
        newest = api.model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        # The commit that `transformers` takes. A mirror's `main` may name one that it lacks.
        resolved = api.resolve_revision(name, revision=revision, cache_dir=cache)
        revision = newest if needs_newest else resolved
    except Exception as error:
        may_have_moved = not _COMMIT.fullmatch(revision or "")
        if needs_newest and may_have_moved and not isinstance(error, OfflineModeIsEnabled):
            raise
        silence = None if isinstance(error, HfHubHTTPError) else error
    try:
        path = snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            allow_patterns=patterns,
            ignore_patterns=ignored,
            local_files_only=bool(silence),
        )
    except LocalEntryNotFoundError as error:
        raise error from silence or error.__cause__
    return Path(str(path))


def explain(error: BaseException, revision: str | None) -> str:
    """The fault and its mend. The client's own first line is only a status and a request's id."""
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case GatedRepoError():
            return "it is gated: accept its terms on the Hub, and set HF_TOKEN"
        case RepositoryNotFoundError():
            return "the Hub shows no such repository: check its spelling, and HF_TOKEN"
        case RevisionNotFoundError():
            return f"it has no revision {revision!r}: name a branch, a tag or a commit"
        case DisabledRepoError():
            return "the Hub has disabled it: choose another"
        case HfHubHTTPError():
            status = error.response.status_code
            return _BY_STATUS.get(status, f"the Hub answered {status}: try again")
        case OfflineModeIsEnabled():
            return "it is not in the cache: unset HF_HUB_OFFLINE"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            return f"{first_line(error)[:200]}: give the cache a disk that it can write to"
    return f"the Hub did not answer ({first_line(error)[:120]}): check the network"
