"""Reads a model's config files into a `ModelInfo`, before any weight is fetched."""

import json
import logging
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.files import read_json, read_optional_json
from appliance.config.model import DecoderSpec, ModelInfo, ModelSpec, Pooling
from appliance.config.settings import DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL, Settings
from appliance.models.families import family_of
from appliance.models.families.family import Family
from appliance.models.files.backend_survey import survey_backend
from appliance.models.files.config_json import config_from_json
from appliance.models.files.config_overrides import apply_overrides
from appliance.models.files.hub import ModelFiles, open_model
from appliance.models.files.media import (
    choose_media,
    fetch_tower_weights,
    lacks_tower,
    log_text_only,
    open_tower,
    read_vision_config,
)
from appliance.models.files.pooling import read_pooling
from appliance.models.files.quantization import (
    check_unused_scales,
    find_quantization_config,
    with_quantization,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model whose config files have been read, and whose weights may still be on the Hub."""

    files: ModelFiles
    tower_files: ModelFiles | None  # Of a vision tower that is stored separately.
    info: ModelInfo  # Without what the tokenizer, the processor and the sampling flags add.
    generation_config: dict[str, Any]
    default_template: str  # The built-in chat template to use if the model brings none.

    def fetch_weights(self, info: ModelInfo) -> ModelInfo:
        """Fetches the weights, and returns `info` with the location of the tower's."""
        self.files.fetch_weights()
        for dense in info.pooling.dense if info.pooling else ():
            self.files.subfolder(dense.subfolder).fetch_weights(allows_pickle=True)
        if not (info.media and info.decoder):
            return info
        if not self.tower_files:
            if not lacks_tower(self.files.folder):
                return info
            log_text_only("the checkpoint has no tower")
            return replace(info, media=None, spec=info.decoder.without_media())
        media = fetch_tower_weights(info.media, self.files.folder, self.tower_files)
        return replace(info, media=media)


def choose_model(settings: Settings) -> str:
    """The folder or Hub id to serve: the one given, or else the default for the device."""
    if settings.model_path:
        return settings.model_path
    on_gpu = _has_gpu() if settings.device == "auto" else settings.device == "cuda"
    return DEFAULT_GPU_MODEL if on_gpu else DEFAULT_CPU_MODEL


def _has_gpu() -> bool:
    """Asks torch in a subprocess, since the supervisor never imports it."""
    probe = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-P", "-c", probe], check=False).returncode == 0


def open_checkpoint(name: str, settings: Settings) -> Checkpoint:
    """Reads the config files of a folder or a Hub id, and checks them against the settings."""
    files = open_model(name, settings.revision, settings.download_dir)
    folder = files.folder
    values = read_values(folder, settings.json_model_override_args)
    values = find_quantization_config(values, files)
    family = family_of(values, on_backend=settings.model_impl == "transformers")
    tower_files = open_tower(files, values, settings) if family.media else None
    if tower_files:
        values["vision_config"] = read_vision_config(tower_files)

    config, spec = describe(folder, values, family)
    if isinstance(spec, DecoderSpec) and spec.uses_transformers_backend:
        log.warning(
            "Running %s on the Transformers backend, which is slower than our own families",
            config.architectures[0],
        )
        spec = replace(spec, backend=survey_backend(config))
    spec = with_quantization(spec, values, settings.quantization)
    check_unused_scales(spec, settings)
    decoder = spec if isinstance(spec, DecoderSpec) else None
    if settings.enable_return_routed_experts and not (decoder and decoder.moe):
        raise StartError("--enable-return-routed-experts needs a native MoE model: leave it out")
    pooling = read_pooling(files, config, spec, settings.is_embedding)
    media = None
    if decoder and decoder.has_towers:
        media = choose_media(family.media, tower_files or files, settings, pools=bool(pooling))
        spec = decoder if media else decoder.without_media()
    context_length = _context_length(spec, pooling, settings)
    spec = without_unreached_window(spec, context_length)

    files.fetch("generation_config.json")
    generation_config = read_optional_json(folder / "generation_config.json", "the model's")
    eos_ids = _eos_token_ids(config, generation_config)
    info = ModelInfo(
        folder=str(folder),
        spec=spec,
        model_type=values.get("model_type", config.model_type),
        architectures=config.architectures,
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        context_length=context_length,
        sampled_ids=spec.vocab_size,
        end_ids=frozenset(token for token in eos_ids if 0 <= token < spec.vocab_size),
        sampling_defaults={},
        pooling=pooling,
        config=json.loads(config.to_json_string(use_diff=False)),
        media=media,
    )
    return Checkpoint(
        files=files,
        tower_files=tower_files,
        info=info,
        generation_config=generation_config,
        default_template=family.media.template if family.media else "",
    )


def _context_length(spec: ModelSpec, pooling: Pooling | None, settings: Settings) -> int:
    default = spec.max_positions
    if pooling and pooling.length:
        default = min(default, pooling.length)
    context = settings.context_length or default
    if context > spec.max_positions:
        raise StartError(
            f"--context-length is {context:,} but the model was made for {spec.max_positions:,}: "
            "lower it, or add RoPE scaling with --json-model-override-args"
        )
    for rope in spec.ropes if isinstance(spec, DecoderSpec) else ():
        if rope.kind == "longrope" and context > rope.original_max_positions:
            log.info(
                "LongRoPE has its long factors: --context-length %d gives the short ones",
                rope.original_max_positions,
            )
    return context


def without_unreached_window(spec: ModelSpec, context: int) -> ModelSpec:
    """The spec with no sliding window, if no request of `context` tokens reaches past it."""
    if not isinstance(spec, DecoderSpec):
        return spec
    unreached = [index for index, each in spec.attentions.items() if each.window >= context]
    plain = spec.with_attention(unreached, window=0)
    # Only one kind of attention can be full, and Gemma 4's two have different heads.
    return plain if sum(not each.window for each in plain.attention_groups) <= 1 else spec


def read_values(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """The values of a folder's config.json, with the overrides."""
    return apply_overrides(read_json(folder / "config.json", "the model's"), overrides)


def read_config(values: dict[str, Any], family: Family) -> Any:
    """The `transformers` config for the values of a config.json."""
    return config_from_json(family.adapt(values) | {"model_type": family.model_type})


def describe(folder: Path, values: dict[str, Any], family: Family) -> tuple[Any, ModelSpec]:
    """The `transformers` config, and the spec that the family makes of it."""
    try:
        config = read_config(values, family)
        return config, family.describe(config)
    except StartError:
        raise
    except Exception as error:  # Configs validate themselves with errors of many kinds.
        reason = " ".join(str(error).split())[:200]
        raise StartError(f"{folder / 'config.json'} is not a valid config: {reason}") from None


def _eos_token_ids(config: Any, generation_config: dict[str, Any]) -> list[int]:
    """The EOS tokens of all the configs. Each may name none, one or a list."""
    ids = []
    for value in (
        generation_config.get("eos_token_id"),
        getattr(config, "eos_token_id", None),
        getattr(config.get_text_config(), "eos_token_id", None),
    ):
        if isinstance(value, int):
            ids.append(value)
        elif value is not None:
            ids.extend(value)
    return ids
