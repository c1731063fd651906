"""The names of a checkpoint's safetensors files, and of the tensors in them."""

import re
from pathlib import Path, PurePosixPath

from appliance.config.errors import StartError
from appliance.config.files import read_json, read_optional_json
from appliance.config.model import HEAD

PICKLE = "pytorch_model.bin"
USUAL_ENTRIES = ("model.safetensors", "model.safetensors.index.json")
_DECODER_PREFIX = re.compile(r"^(model\.)?(language_model\.(model\.)*|text_model\.|backbone\.)")
_DECODER_PARTS = (
    "layers.",
    "embed_tokens",
    "per_layer_",
    "embeddings.",
    "norm.",
    "norm_f.",
    "embedding_norm.",
)
_TOWER = re.compile(
    r"(model\.)?\w*(vision|visual|image|video|audio|speech|projector|connector|resampler)"
)


def is_in_tower(name: str) -> bool:
    """Whether a multimodal checkpoint's tensor belongs to a tower, or to its projector."""
    return bool(_TOWER.match(name))


def decoder_name(name: str) -> str:
    """Returns a tensor's name as a checkpoint of only the decoder and its head would have it."""
    name = _DECODER_PREFIX.sub("model.", name).replace(f"model.{HEAD}", HEAD)
    name = name.replace("model.blocks.", "model.layers.")  # As `transformers` saves Kimi K2.5.
    is_headless = name.startswith(_DECODER_PARTS)
    return f"model.{name}" if is_headless else name


def is_inside(name: object) -> bool:
    """Whether a name from a model's files is a path under the model's folder.

    Links are not followed, since the Hub's cache is made of them.
    """
    if not isinstance(name, str) or "\0" in name:
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def entry_names(folder: Path) -> tuple[str, ...]:
    """The names that the weights' single file or their index may have, the preferred one first."""
    config = folder / "config.json"
    named = read_optional_json(config, "the model's").get("transformers_weights")
    return (_checked(named, config),) if named else USUAL_ENTRIES


def shard_names(folder: Path, entry: str) -> list[str]:
    """The files that an index names, or else the entry itself."""
    if not entry.endswith(".index.json"):
        return [entry]
    index = folder / entry
    weight_map = read_json(index, "the shard index").get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartError(f"{index} is not a shard index: fetch it again")
    return sorted({_checked(name, index) for name in weight_map.values()})


def list_shards(folder: Path) -> list[Path]:
    """The files of a folder's weights. The list is empty if it has none in safetensors."""
    for entry in entry_names(folder):
        if (folder / entry).exists():
            return [folder / name for name in shard_names(folder, entry)]
    return []


def _checked(name: object, origin: Path) -> str:
    if not is_inside(name):
        raise StartError(
            f"{origin} names {name!r:.200}, which is not a path inside the model's folder: "
            "put the file there, and correct the name"
        )
    return str(name)
