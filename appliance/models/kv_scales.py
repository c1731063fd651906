"""Reads the scales that a checkpoint has for an FP8 KV cache.

They belong to the cache, and are not in the weight table. So a weight update leaves them as they
are, and stored weight versions do not depend on the cache's dtype.
"""

import logging
import re
from functools import partial
from pathlib import Path
from types import MappingProxyType

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec, DecoderSpec
from appliance.config.parallel import ParallelConfig
from appliance.config.sharding import Section, Sharding
from appliance.config.weight_files import decoder_name
from appliance.layers.shards import take_shard
from appliance.models.loader import find_shards, read_safetensors

log = logging.getLogger(__name__)
# By layer, [2, KV heads] in float32: the scales of keys, then of values. An absent layer's are 1.
KVScales = dict[int, Tensor]
# ModelOpt has them in `k_proj` and `v_proj`. The scales of queries are not read, since queries stay
# in the model's dtype.
_NAME = re.compile(r"model\.layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_(scale|zero_point)")
_ROWS = MappingProxyType({"k": [0], "v": [1], "kv": [0, 1]})
_REMEDY = "use --kv-cache-dtype fp8_e5m2, which needs no scales, or auto"


def read_kv_scales(folder: Path, spec: DecoderSpec) -> KVScales:
    """Returns the whole model's scales for an E4M3 cache, whether or not its config names them."""
    scales: KVScales = {}
    parse_name = partial(_parse_name, spec)
    attentions = spec.attentions
    for name, tensor in read_safetensors(find_shards(folder), parse_name):
        found = parse_name(name)
        assert found
        layer = int(found[1])
        attention = attentions.get(layer)
        if not attention:  # An MTP head, whose KV stays in the model's dtype.
            continue
        values = tensor.float().flatten()
        if found[3] == "scale":
            _check_scales(name, values, attention)
            scales.setdefault(layer, torch.ones(2, attention.num_kv_heads))
            scales[layer][_ROWS[found[2]]] = values
        elif values.any():
            raise StartError(f"{name} is not 0, and the KV cache has no zero points: {_REMEDY}")
    log.info("The checkpoint has KV scales for %d of %d layers", len(scales), len(attentions))
    return scales


def shard_kv_scales(scales: KVScales, parallel: ParallelConfig) -> KVScales:
    """Returns the scales of the rank's KV heads."""
    shards = {}
    for layer, by_head in scales.items():
        num_heads = by_head.shape[1]
        sharding = Sharding("attention", 1, (Section(num_heads, num_heads),))
        shards[layer] = take_shard(by_head, sharding, parallel).contiguous()
    return shards


def _parse_name(spec: DecoderSpec, name: str) -> re.Match[str] | None:
    return _NAME.fullmatch(spec.our_name(decoder_name(name)))


def _check_scales(name: str, values: Tensor, attention: AttentionSpec) -> None:
    if len(values) not in (1, attention.num_kv_heads) and not attention.mla:
        raise StartError(
            f"{name} has {len(values)} scales, and only one, or one for each KV head, is "
            f"supported: {_REMEDY}"
        )
    if not (values.isfinite() & (values > 0)).all():
        raise StartError(f"{name} is not a positive number: {_REMEDY}")
    # A checkpoint does not say whether it measured the latent, or the keys and values made from it.
    if attention.mla and values.tolist() != [1]:
        raise StartError(f"{name} is a KV scale, which MLA does not support: {_REMEDY}")
