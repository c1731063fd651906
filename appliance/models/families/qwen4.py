"""Qwen4: Qwen3.5 with several residual streams, indexed attention and n-gram embeddings."""

import math
from itertools import count, islice

from appliance.config.errors import StartError
from appliance.config.model import DecoderSpec, IndexerSpec
from appliance.config.streams import NgramSpec, StreamsSpec
from appliance.models.families.dense import llama
from appliance.models.families.family import Config
from appliance.models.families.moe import qwen_experts, require
from appliance.models.families.qwen_next import with_delta_nets, with_experts, with_mtp
from appliance.protocol.plan import PAGE_SIZE, cdiv

# The parts of the MTP head, and their names in the layer after the last.
_MTP_PARTS = (
    ("mtp.layers.0.", ""),
    ("mtp.fc_embedding.", "e_proj."),
    ("mtp.fc_hidden.", "h_proj."),
    ("mtp.pre_fc_norm_embedding.", "enorm."),
    ("mtp.pre_fc_norm_hidden.", "hnorm."),
    ("mtp.hyper_connection_mixer.", "hyper_connection_mixer."),
)
_INDEXED = "indexed_attention"
_FP8 = "float8_e4m3fn"
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_SEEDS_PER_TABLE = 10_007


def qwen4(config: Config) -> DecoderSpec:
    return _qwen4(llama(config), config)


def qwen4_moe(config: Config) -> DecoderSpec:
    spec = llama(config, config.moe_intermediate_size)
    spec = _qwen4(with_experts(spec, config, qwen_experts(config), dense_layers=[]), config)
    for table, number in enumerate(config.ple_layer_ids):  # They count from 1.
        spec = spec.with_layers([number - 1], ngrams=_ngrams(config, table))
    return spec


def _qwen4(spec: DecoderSpec, config: Config) -> DecoderSpec:
    streams = StreamsSpec(count=config.hc_count, rank=config.hc_lowrank)
    spec = spec.with_layers(norm_placement="hyper", streams=streams)
    spec = spec.with_attention(indexer=_indexer(config))
    has_sigmoid_gate = config.output_gate_type == "sigmoid"
    spec = with_delta_nets(spec, config, _INDEXED, has_sigmoid_gate=has_sigmoid_gate)
    if not spec.recurrent:
        raise StartError("a Qwen4 with no linear attention is not supported")
    num_heads = getattr(config, "num_mtp_layers", None) or getattr(
        config, "mtp_num_hidden_layers", 0
    )
    # A head of another kind is left out, and the model then has none to draft with.
    if not num_heads or (getattr(config, "mtp_layer_types", None) or [_INDEXED])[0] != _INDEXED:
        return spec
    return with_mtp(spec, _MTP_PARTS)


def _indexer(config: Config) -> IndexerSpec:
    block_size = config.indexer_compress_ratio
    if PAGE_SIZE % block_size:
        raise StartError(
            f"indexer_compress_ratio is {block_size}, which is not supported: "
            f"divisors of {PAGE_SIZE} are"
        )
    return IndexerSpec(
        num_heads=config.indexer_n_heads,
        head_dim=config.indexer_head_dim,
        block_size=block_size,
        num_blocks=config.indexer_budget // block_size,
    )


def _ngrams(config: Config, table: int) -> NgramSpec:
    """Describes one of the model's tables. Each head of each has the next prime number of rows."""
    require(config, ple_embedding_dtype=(None, "bfloat16", "float16", _FP8))
    num_heads = (config.ngram_size - 1) * config.heads_per_ngram
    primes = filter(_is_prime, count(max(config.ngram_vocab_size_base, 2)))
    head_rows = tuple(islice(primes, table * num_heads, (table + 1) * num_heads))
    multiple = config.make_ngram_vocab_size_divisible_by
    # Each multiplier is odd, and so small that its product with any token fits an int64.
    bound = max((2**63 - 1) // config.vocab_size // 2, 1)
    seed = config.seed + table * _SEEDS_PER_TABLE
    end_ids = config.eos_token_id
    spec = NgramSpec(
        multipliers=tuple(
            2 * (_split_mix(seed + (index + 2) * _GOLDEN_GAMMA) % bound) + 1
            for index in range(config.ngram_size)
        ),
        head_rows=head_rows,
        num_rows=cdiv(sum(head_rows), multiple) * multiple,
        num_shards=config.split_ngram_parts,
        size=config.ple_embed_dim,
        boundary_id=end_ids[0] if isinstance(end_ids, list) else end_ids,
        conv_width=config.ple_conv_kernel_size,
        is_fp8=getattr(config, "ple_embedding_dtype", None) == _FP8,
    )
    if not 2 <= spec.conv_span <= PAGE_SIZE:
        raise StartError(
            f"an n-gram convolution over {spec.conv_span} tokens is not supported: "
            f"2 to {PAGE_SIZE} are"
        )
    return spec


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _split_mix(state: int) -> int:
    """The output function of SplitMix64."""
    state %= 2**64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state = (state ^ (state >> shift)) * factor % 2**64
    return state ^ (state >> 31)
