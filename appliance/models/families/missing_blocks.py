"""Names the building block for whose lack a model is refused."""

from typing import Any

# A config's key that gives a block away. The more particular ones come first.
_BLOCKS = (
    ("is_encoder_decoder", "an encoder with cross-attention"),
    ("add_cross_attention", "cross-attention"),
    ("cross_attention_layers", "cross-attention"),
    ("compress_ratios", "compressed sparse attention"),
    ("compress_rates", "compressed sparse attention"),
    ("linear_attn_config", "Kimi delta attention"),
    ("index_topk", "MLA with an indexer"),
    ("attention_chunk_size", "chunked attention"),
    ("altup_num_inputs", "alternating updates (AltUp)"),
    ("alibi", "ALiBi"),
    ("kv_lora_rank", "MLA in a form of its own"),
)
_PLAIN_LAYERS = ("full_attention", "sliding_attention")


def find_missing_block(values: dict[str, Any]) -> str | None:
    """Returns what a model that is in none of our families needs, if its config tells."""
    text = values.get("text_config")
    settings = values | text if isinstance(text, dict) else values
    for key, block in _BLOCKS:
        if settings.get(key):
            return f"{block} ({key})"
    for layer_type in settings.get("layer_types") or ():
        if layer_type not in _PLAIN_LAYERS:
            return f"layers of the type {layer_type!r}"
    if isinstance(text, dict):
        return f"a text model of the type {text.get('model_type')!r}"
    return None
