"""Finds the draft model for speculative decoding, and checks that it suits the target model."""

from pathlib import Path
from typing import Any

from appliance.config.errors import StartError
from appliance.config.files import read_json
from appliance.config.model import DecoderSpec, DraftModel, EncoderSpec, ModelInfo
from appliance.config.settings import Settings
from appliance.models.families import family_of
from appliance.models.families.eagle import eagle3_family
from appliance.models.families.moe import mtp
from appliance.models.files.hub import ModelFiles, open_model
from appliance.models.files.model_info import describe, read_values
from appliance.models.files.quantization import (
    check_unused_scales,
    find_quantization_config,
    with_quantization,
)
from appliance.models.files.tokenizer import fetch_tokenizer


def read_draft_model(target: ModelInfo, settings: Settings) -> DraftModel | None:
    """The draft model, with its weights fetched. None if the algorithm, if any, needs no model."""
    _check_flags(target, settings)
    if not target.decoder:
        return None
    if settings.speculative_algorithm == "NEXTN":
        return DraftModel(target.folder, mtp(target.decoder))
    name = settings.speculative_draft_model_path
    if not name:
        return None
    files = open_model(name, settings.speculative_draft_model_revision, settings.download_dir)
    values = find_quantization_config(read_values(files.folder, overrides={}), files)
    if settings.speculative_algorithm == "EAGLE3":
        _, spec = describe(files.folder, values, eagle3_family(target.decoder))
    else:
        spec = _standalone_spec(name, files, values, target)
    spec = with_quantization(spec, values, None)
    check_unused_scales(spec, settings)
    assert isinstance(spec, DecoderSpec)
    if settings.load_format != "dummy":
        files.fetch_weights(allows_pickle=True)
    return DraftModel(str(files.folder), spec)


def _check_flags(target: ModelInfo, settings: Settings) -> None:
    algorithm = settings.speculative_algorithm
    if algorithm and target.pooling:
        raise StartError("the model does not generate: leave --speculative-algorithm out")
    if not algorithm and (settings.speculative_num_steps or settings.speculative_num_draft_tokens):
        raise StartError("a number of drafts is given: choose a --speculative-algorithm too")
    has_path = bool(settings.speculative_draft_model_path)
    needs_path = algorithm in ("STANDALONE", "EAGLE3")
    if has_path != needs_path:
        raise StartError(
            "--speculative-draft-model-path goes with --speculative-algorithm STANDALONE or "
            "EAGLE3: give both, or neither"
        )
    if algorithm == "EAGLE3" and target.uses_transformers_backend:
        raise StartError("EAGLE3 needs one of our own families: choose NGRAM or STANDALONE")
    if algorithm == "EAGLE3" and target.decoder and target.decoder.streams:
        raise StartError("an EAGLE3 head cannot read several residual streams: choose NEXTN")


def _standalone_spec(
    name: str, files: ModelFiles, values: dict[str, Any], target: ModelInfo
) -> DecoderSpec:
    """The spec of a smaller model that drafts on its own."""
    family = family_of(values)
    unsupported = f"{name} cannot draft: choose a text model of our own families"
    if values.get("mm_vision_tower"):
        raise StartError(unsupported)
    _, spec = describe(files.folder, values, family)
    if isinstance(spec, DecoderSpec) and spec.uses_transformers_backend:
        raise StartError(unsupported)
    if isinstance(spec, DecoderSpec) and spec.recurrent:
        raise StartError(f"{name} has recurrent layers, and cannot draft: choose NEXTN or NGRAM")
    if isinstance(spec, EncoderSpec) or spec.num_labels or spec.vocab_size < target.sampled_ids:
        raise StartError(f"{name} cannot generate the model's {target.sampled_ids:,} tokens")
    # Fetch all of it, or the cache would hold a model that starts offline with parts missing.
    files.fetch("generation_config.json")
    fetch_tokenizer(files, template_name=None, trusts_code=False)
    if _vocabularies_differ(Path(target.folder), files.folder):
        raise StartError(f"{name} has other tokens than the model: choose one of its family")
    if spec.per_layer_embeddings or any(a.kv_source is not None for a in spec.attentions.values()):
        raise StartError(f"{name} has per-layer embeddings or shared KV, and cannot draft")
    return spec.without_media()


def _vocabularies_differ(target_folder: Path, draft_folder: Path) -> bool:
    """Whether a token has two ids. No output would change, but no draft would be accepted."""
    files = [target_folder / "tokenizer.json", draft_folder / "tokenizer.json"]
    if not all(file.exists() for file in files):
        return False
    target, draft = (read_json(file, "the model's").get("model", {}).get("vocab") for file in files)
    if isinstance(target, dict) and isinstance(draft, dict):
        return any(draft.get(text, token) != token for text, token in target.items())
    return bool(target != draft)
