"""Small GPUs, and the models that people expect to serve on them."""

from typing import NamedTuple

from appliance.runner.memory import GIB
from tests.support.server import ROOT

SHAPES = ROOT / "ops/benchmarks/shapes"
QWEN3_4B = {  # The default model, as changes to the shape of Qwen3-0.6B.
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "max_position_embeddings": 262144,
}


class Card(NamedTuple):
    usable_bytes: int  # What CUDA may allocate, its own context included.
    shape: str
    overrides: dict
    min_pool_tokens: int


SMALL_CARDS = {
    "4B on 12 GB": Card(int(11.6 * GIB), "qwen3-0.6b", QWEN3_4B, 16_000),
    "8B on 24 GB": Card(22 * GIB, "llama-3.1-8b", {}, 32_000),
}
