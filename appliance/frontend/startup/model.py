"""Reads a model for serving: its checkpoint, and what the frontend's own parts make of it."""

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.frontend import TextConfig
from appliance.config.media import MediaSpec
from appliance.config.model import ModelInfo, Pooling
from appliance.config.settings import Settings
from appliance.frontend.inputs.media.processors import read_processor
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.startup.sampling_defaults import read_sampling_defaults
from appliance.frontend.startup.text_config import read_tokenizer
from appliance.models.families import RERANKER_KEY
from appliance.models.files.model_info import Checkpoint, open_checkpoint


def read_model(name: str, settings: Settings) -> tuple[ModelInfo, TextConfig | None]:
    """Describes the model in a folder or on the Hub, and fetches its weights.

    The weights come last, so that a model that cannot be served is refused before the download.
    """
    checkpoint, model, text = describe_model(name, settings)
    return model if settings.load_format == "dummy" else checkpoint.fetch_weights(model), text


def describe_model(
    name: str, settings: Settings
) -> tuple[Checkpoint, ModelInfo, TextConfig | None]:
    """All of `read_model` that needs no weights."""
    checkpoint = open_checkpoint(name, settings)
    model = checkpoint.info
    if settings.is_embedding and model.config.get(RERANKER_KEY):  # From vLLM's --runner pooling.
        model = replace(model, pooling=None)
    if model.media:
        model = replace(model, media=_with_normalization(model.media))
    text = None
    if not settings.skip_tokenizer_init:
        model, text = _with_tokenizer(name, model, checkpoint, settings)
    defaults = read_sampling_defaults(checkpoint.generation_config, settings)
    return checkpoint, replace(model, sampling_defaults=defaults), text


def _with_normalization(media: MediaSpec) -> MediaSpec:
    """Adds the image processor's mean and std. The frontend sends bytes, and the tower scales."""
    processor = read_processor(media)  # It checks an audio model's processor too.
    if "image" not in media.placeholders:
        return media
    scale = processor.rescale_factor if processor.do_rescale else 1.0
    mean = processor.image_mean if processor.do_normalize else [0]
    std = processor.image_std if processor.do_normalize else [1]
    return replace(
        media,
        mean=tuple(value / scale for value in mean),
        std=tuple(value / scale for value in std),
    )


def _with_tokenizer(
    name: str, model: ModelInfo, checkpoint: Checkpoint, settings: Settings
) -> tuple[ModelInfo, TextConfig]:
    """Limits sampling to the tokenizer's ids, and adds its EOS and end-of-turn tokens."""
    text, encoder = read_tokenizer(
        checkpoint.files, settings, model.media, checkpoint.default_template
    )
    end_of_turn_id = encoder.id_of(text.turn_end) if text.turn_end else None
    if end_of_turn_id is not None:  # A stop token serves, so no stop string is needed.
        text = replace(text, turn_end="")
    vocab_size = model.spec.vocab_size
    end_ids = {
        token
        for token in (encoder.end_id, end_of_turn_id)
        if token is not None and 0 <= token < vocab_size
    }
    model = replace(
        model, sampled_ids=min(encoder.size, vocab_size), end_ids=model.end_ids | end_ids
    )
    if not model.pooling and _is_causal_reranker(name, model, text):
        model = replace(model, causal_reranking=_causal_reranking(encoder))
    return model, text


def _is_causal_reranker(name: str, model: ModelInfo, text: TextConfig) -> bool:
    """Qwen3-Reranker's config is that of any Qwen3, so other signs must tell."""
    return (
        bool(model.config.get(RERANKER_KEY))
        or "qwen3-reranker" in name.lower().replace("_", "-")
        or "Judge whether the Document meets the requirements" in (text.chat_template or "")
    )


def _causal_reranking(encoder: TextEncoder) -> Pooling:
    no, yes = encoder.id_of("no"), encoder.id_of("yes")
    if no is None or yes is None:
        raise StartError('a causal reranker needs the tokens "yes" and "no": check its tokenizer')
    return Pooling(
        "lasttoken", normalizes=False, labels=("yes",), is_sigmoid=True, verdict_ids=(no, yes)
    )
