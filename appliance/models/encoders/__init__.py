"""Encoders, which take whole prompts packed together, with no padding and no KV cache."""

from appliance.config.model import EncoderSpec
from appliance.kernels.interface import Kernels
from appliance.layers.parameters import Parameters
from appliance.layers.rope import RopeTables
from appliance.models.encoders.base import Encoder
from appliance.models.encoders.bert import Bert
from appliance.models.encoders.gemma import EmbeddingGemma
from appliance.models.encoders.modernbert import ModernBert


def build_encoder(
    spec: EncoderSpec, params: Parameters, kernels: Kernels, rope_tables: RopeTables
) -> Encoder:
    if spec.kind == "bert":
        return Bert(spec, params, kernels)
    encoder_type = ModernBert if spec.kind == "modernbert" else EmbeddingGemma
    return encoder_type(spec, params, kernels, rope_tables)
