"""A model's files, in a folder or on the Hub.

Each file is requested by its name. Nothing lists a repository, since many mirrors cannot.
"""

import errno
import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from huggingface_hub import (
    HfFileMetadata,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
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
from appliance.config.weight_files import PICKLE, entry_names, is_inside, list_shards, shard_names

log = logging.getLogger(__name__)
_PARALLEL_DOWNLOADS = 8
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NO_GGUF = "GGUF is not supported, so choose a copy in safetensors"
_ADVICE_BY_STATUS = {
    401: "the Hub refuses HF_TOKEN: set a valid one",
    402: "the account has used up its downloads: wait, or raise its allowance",
    403: "HF_TOKEN may not read it: give the token access to this and to gated repositories",
    429: "the Hub's rate limit is reached: wait, or set HF_TOKEN",
}


class FetchError(StartError):
    """A failure to get a repository's files. `reason` is the cause and the fix."""

    def __init__(self, repository: str, reason: str) -> None:
        super().__init__(f"{repository} is not a folder and could not be fetched: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class ModelFiles:
    """A model's files in a local folder, where there is nothing to fetch."""

    folder: Path

    def fetch(self, *names: str) -> None:
        """Downloads those of the files that the model has into `folder`."""

    def require(self, *names: str, advice: str = "choose a complete copy") -> None:
        """Downloads files that must exist. In a local folder, their reader reports one missing."""

    def is_unknown(self, name: str) -> bool:
        """Whether a file is not cached, and the Hub cannot be asked if the model has it."""
        return False

    def subfolder(self, name: str) -> "ModelFiles":
        return ModelFiles(self.folder / name)

    def missing_weight_bytes(self) -> int:
        """What `fetch_weights` would download."""
        return 0

    def fetch_weights(self, allows_pickle: bool = False) -> None:
        """Downloads the weights. Draft models and vision towers are often only a pickle."""
        entries = entry_names(self.folder)
        if allows_pickle:
            entries += (PICKLE,)
        for entry in entries:
            self.fetch(entry)
            if (self.folder / entry).exists():
                self.require(*shard_names(self.folder, entry))
                return
        self.require(entries[0], advice="choose a copy with its weights in safetensors")


@dataclass(frozen=True)
class Snapshot(ModelFiles):
    """A model's files at one commit of a repository, in the Hub's cache.

    Without the Hub, a file that is not cached counts as absent. So callers fetch optional files
    before those that they cannot do without: an interrupted download then never looks done.
    """

    repository: str
    commit: str
    cache: Path | None
    prefix: PurePosixPath  # Where `folder` is in the repository.
    outage: Exception | None = None  # Why only the cache is used.

    def fetch(self, *names: str) -> None:
        if self.outage:
            return
        wanted = {name for name in names if is_inside(name)}
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        with _explain_errors(self.repository, self.commit), pool:
            list(pool.map(self._download, sorted(wanted)))

    def require(self, *names: str, advice: str = "choose a complete copy") -> None:
        self.fetch(*names)
        for name in names:
            if self.is_unknown(name):
                assert self.outage
                reason = explain(self.outage, self.commit)
                raise FetchError(self.repository, f"{name[:200]!r} is needed, and {reason}")
            if not (self.folder / name).exists():
                raise FetchError(self.repository, f"it has no {name[:200]!r}: {advice}")

    def is_unknown(self, name: str) -> bool:
        return self.outage is not None and not self._is_in_cache(name)

    def subfolder(self, name: str) -> ModelFiles:
        if name and not is_inside(name):
            return super().subfolder(name)
        return replace(self, folder=self.folder / name, prefix=self.prefix / name)

    def fetch_weights(self, allows_pickle: bool = False) -> None:
        if not self.outage:
            log.info("Fetching the weights of %s", self.repository)
        super().fetch_weights(allows_pickle)

    def missing_weight_bytes(self) -> int:
        if self.outage:
            return 0
        for entry in entry_names(self.folder):
            if entry.endswith(".index.json"):
                self.fetch(entry)
            is_here = (self.folder / entry).exists()
            names = shard_names(self.folder, entry) if is_here else [entry]
            paths = [str(self.prefix / name) for name in names if not self._is_in_cache(name)]
            pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
            with _explain_errors(self.repository, self.commit), pool:
                found = list(
                    pool.map(partial(look_up, self.repository, revision=self.commit), paths)
                )
            if is_here or any(found):
                return sum(metadata.size or 0 for metadata in found if metadata)
        return 0

    def _is_in_cache(self, name: str) -> bool:
        """Whether the cache holds the file, or a record that this commit has no such file."""
        path = str(self.prefix / name)
        return try_to_load_from_cache(self.repository, path, self.cache, self.commit) is not None

    def _download(self, name: str) -> None:
        if self._is_in_cache(name):
            return
        path = str(self.prefix / name)
        try:
            hf_hub_download(self.repository, path, revision=self.commit, cache_dir=self.cache)
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            if not _is_file_not_found(error):
                raise


def open_model(
    name: str, revision: str | None, cache: Path | None, probes: Sequence[str] = ("config.json",)
) -> ModelFiles:
    """The files of a folder or of a Hub id. `probes` are as in `open_snapshot`."""
    folder = Path(name).expanduser()
    if _is_gguf(folder):
        raise StartError(f"{name} cannot be served: {_NO_GGUF}")
    if folder.is_dir():
        return ModelFiles(folder.absolute())
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise StartError(f"{name} is not a folder: give a model's folder, or a Hub id")
    log.info("Fetching the description of %s", name)
    return open_snapshot(name, revision, probes, cache=cache)


def is_cached(repository: str, revision: str | None, cache: Path | None) -> bool:
    """Whether the cache has a model's config and all its weights."""
    with _explain_errors(repository, revision):
        cached = _find_cached(repository, revision, ["config.json"], cache)
    shards = list_shards(cached.folder) if cached else []
    return bool(shards) and all(shard.exists() for shard in shards)


def _is_gguf(path: Path) -> bool:
    """Whether a path is a GGUF file, or a folder that has some and no config.json."""
    if path.is_dir():
        return not (path / "config.json").exists() and any(path.glob("*.gguf"))
    return path.suffix == ".gguf"


def open_snapshot(
    repository: str,
    revision: str | None,
    probes: Sequence[str],
    cache: Path | None = None,
    needs_newest: bool = False,
) -> Snapshot:
    """The commit that a revision names, found by requesting the first of `probes` that exists.

    If the Hub fails, the cached commit is used. With `needs_newest`, a branch's cached commit is
    used only in offline mode.
    """
    with _explain_errors(repository, revision):
        cached = _find_cached(repository, revision, probes, cache)
        try:
            return _resolve_on_hub(repository, revision, probes, cache, retries=not cached)
        except RevisionNotFoundError:
            raise
        except Exception as error:  # Which error the network raises depends on the client.
            is_offline = isinstance(error, OfflineModeIsEnabled)
            may_be_stale = not is_offline and not _COMMIT.fullmatch(revision or "")
            if not cached or (needs_newest and may_be_stale):
                raise
            if may_be_stale:
                log.warning("Using the cached copy of %s: %s", repository, first_line(error))
            return replace(cached, outage=error)


def look_up(
    repository: str, name: str, revision: str | None, retries: bool = False
) -> HfFileMetadata | None:
    """A file's metadata from the Hub, never from the cache. None if the file does not exist.

    With `retries`, a 5xx error is retried. A timeout is not, as that would take minutes.
    """
    url = hf_hub_url(repository, name, revision=revision)
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        try:
            return get_hf_file_metadata(url, timeout=timeout)
        except HfHubHTTPError as error:
            if not retries or error.response.status_code < 500:
                raise
            return get_hf_file_metadata(url, timeout=timeout, retry_on_errors=True)
    except HfHubHTTPError as error:
        if _is_file_not_found(error):
            return None
        raise


def _resolve_on_hub(
    repository: str, revision: str | None, probes: Sequence[str], cache: Path | None, retries: bool
) -> Snapshot:
    for probe in probes:
        if found := look_up(repository, probe, revision, retries):
            # Only a download by the branch's name records the commit for offline starts. Its
            # result is not used, since the client answers from the cache when the Hub fails.
            hf_hub_download(repository, probe, revision=revision, cache_dir=cache)
            path = hf_hub_download(repository, probe, revision=found.commit_hash, cache_dir=cache)
            return _snapshot_of(repository, probe, str(path), cache)
    advice = _NO_GGUF if "gguf" in repository.lower() else "check its spelling and its revision"
    raise FetchError(repository, f"the Hub shows no {probes[0]} in it: {advice}")


def _find_cached(
    repository: str, revision: str | None, probes: Sequence[str], cache: Path | None
) -> Snapshot | None:
    for probe in probes:
        path = try_to_load_from_cache(repository, probe, cache, revision)
        if isinstance(path, str):
            return _snapshot_of(repository, probe, path, cache)
    return None


def _snapshot_of(repository: str, name: str, path: str, cache: Path | None) -> Snapshot:
    """The snapshot that holds a cached file. Its folder is named after its commit."""
    folder = Path(path).absolute().parents[name.count("/")]
    return Snapshot(
        folder=folder,
        repository=repository,
        commit=folder.name,
        cache=cache,
        prefix=PurePosixPath(),
    )


def _is_file_not_found(error: BaseException) -> bool:
    """Whether an error is a 404 for one file. Mirrors send it without the Hub's error code."""
    error = _cause(error)
    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    if not isinstance(error, HfHubHTTPError):
        return False
    return error.response.status_code == 404 and error.response.request.method == "HEAD"


def _cause(error: BaseException) -> BaseException:
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


@contextmanager
def _explain_errors(repository: str, revision: str | None) -> Iterator[None]:
    """Turns any error of the Hub client into a `StartError` that names the fix."""
    try:
        yield
    except FetchError:
        raise
    except HFValidationError:
        raise StartError(
            f"{repository!r} is neither a folder nor a Hub id: check its spelling"
        ) from None
    except Exception as error:  # Which error the network raises depends on the client's version.
        raise FetchError(repository, explain(error, revision)) from error


def explain(error: BaseException, revision: str | None) -> str:
    """An error's cause and fix. The Hub client's own message is only a status and a request id."""
    error = _cause(error)
    match error:
        case FetchError():
            return error.reason
        case StartError():
            return str(error)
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
            return _ADVICE_BY_STATUS.get(status, f"the Hub answered {status}: try again")
        case OfflineModeIsEnabled():
            return "it is not in the cache: unset HF_HUB_OFFLINE"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            return f"{first_line(error)[:200]}: give the cache a disk that it can write to"
    return f"the Hub did not answer ({first_line(error)[:120]}): check the network"
