"""Finds a model's files, in a folder or on the Hub."""

import logging
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

from appliance.config.errors import StartError, first_line

log = logging.getLogger(__name__)
DESCRIPTION = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")
WEIGHTS = ("model*.safetensors",)


def fetch(name: str, files: tuple[str, ...], revision: str | None, cache: Path | None) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise StartError(f"{name} is not a folder: give a model's folder, or a Hub id")
    log.info("Fetching the %s of %s", "description" if files == DESCRIPTION else "weights", name)
    try:
        path = snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            allow_patterns=list(files),
            ignore_patterns=["original/*", "onnx/*", "openvino/*", "runs/*"],
        )
    except HFValidationError:
        raise StartError(f"{name!r} is neither a folder nor a Hub id: check its spelling") from None
    except GatedRepoError:
        raise StartError(
            f"{name} is gated: accept its terms on the Hub, and set HF_TOKEN"
        ) from None
    except RevisionNotFoundError:
        raise StartError(f"{name} has no revision {revision!r}: check --revision") from None
    except Exception as error:  # Which error the network raises depends on the client's version.
        raise StartError(
            f"{name} is not a folder and could not be fetched from the Hub "
            f"({first_line(error)[:120]}): check its spelling, the network, and HF_TOKEN"
        ) from None
    return Path(str(path))


def fetch_weights(name: str, revision: str | None, cache: Path | None) -> None:
    """Of a draft model or a vision tower, which are often published only as a pickle."""
    if not any(fetch(name, WEIGHTS, revision, cache).glob(WEIGHTS[0])):
        fetch(name, ("pytorch_model.bin",), revision, cache)
