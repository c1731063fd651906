"""Finds the draft model, and checks that it suits the main one."""

from functools import partial
from pathlib import Path

from appliance.config.errors import StartError
from appliance.config.files import read_json
from appliance.config.model import DraftModel, ModelInfo
from appliance.config.settings import Settings
from appliance.models.families import Family, family_of
from appliance.models.families.dense import eagle3
from appliance.models.families.moe import mtp
from appliance.models.files.hub import open_model
from appliance.models.files.model_info import describe, read_values
from appliance.models.files.quantization import QUANTIZED, with_quantization
from appliance.models.files.tokenizer import fetch_tokenizer


def read_draft_model(main: ModelInfo, settings: Settings) -> DraftModel | None:
    algorithm, name = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm and main.pooling:
        raise StartError("the model does not generate: leave --speculative-algorithm out")
    if not algorithm and (settings.speculative_num_steps or settings.speculative_num_draft_tokens):
        raise StartError("a number of drafts is given: choose a --speculative-algorithm too")
    if bool(name) != (algorithm in ("STANDALONE", "EAGLE3")):
        raise StartError(
            "--speculative-draft-model-path goes with --speculative-algorithm STANDALONE or "
            "EAGLE3: give both, or neither"
        )
    if algorithm == "EAGLE3" and main.spec.uses_transformers_backend:
        raise StartError("EAGLE3 needs one of our own families: choose NGRAM or STANDALONE")
    if algorithm == "NEXTN":
        return DraftModel(main.folder, mtp(main.spec))
    if not name:
        return None
    revision = settings.speculative_draft_model_revision
    files = open_model(name, revision, settings.download_dir)
    folder = files.folder
    values = read_values(folder, {})
    if algorithm == "EAGLE3":
        _, spec = describe(folder, values, Family("llama", partial(eagle3, main=main.spec)))
    else:
        family = family_of(values)
        if family.media or (spec := describe(folder, values, family)[1]).uses_transformers_backend:
            raise StartError(f"{name} cannot draft: choose a text model of our own families")
        if spec.encoder or spec.labels or spec.vocab_size < main.sampled_ids:
            raise StartError(f"{name} cannot generate the model's {main.sampled_ids:,} tokens")
        # All of it, or the cache would hold a model that starts offline with parts missing.
        files.fetch("generation_config.json")
        fetch_tokenizer(files, template_name=None, trusts_code=False)
        if _tokens_differ(Path(main.folder), folder):
            raise StartError(f"{name} has other tokens than the model: choose one of its family")
    spec = with_quantization(spec, values.get(QUANTIZED), None)
    if settings.load_format != "dummy":
        files.fetch_weights(allows_pickle=True)
    return DraftModel(str(folder), spec)


def _tokens_differ(*folders: Path) -> bool:
    """Such a draft model would change no output, but none of its drafts would stand."""
    files = [folder / "tokenizer.json" for folder in folders]
    if not all(file.exists() for file in files):
        return False
    ours, theirs = (read_json(file, "the model's").get("model", {}).get("vocab") for file in files)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return any(theirs.get(text, token) != token for text, token in ours.items())
    return bool(ours != theirs)
