"""Each quantized format on the CUDA kernels, against the error that its arithmetic implies.

The truth is `transformers` in float32, on the weights that the format stands for. The yardstick is
the engine on the CPU, whose reference kernels round to bfloat16 and to 8 bits where the GPU does.
"""

import pytest
import torch

from appliance.config.engine import AdapterConfig
from appliance.protocol.request import Identity, LogprobOptions
from tests.support.adapters import adapted, save_adapter, store_adapter
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.families import edit_tensors
from tests.support.gpu import SHAPE
from tests.support.models import Reference, save_model
from tests.support.quantized import FORMATS, INT8_DYNAMIC, INT8_STATIC, save_quantized

DEVICE = "cuda"
SIZES = {"slots": 16, "step_tokens": 320, "dtype": "bfloat16"}
TOP_LOGPROBS = 16  # Each position gives so many errors, which steadies their quantiles.
QUANTILES = 0.5, 0.98
MARGIN = 1.5
GROUPS = {"group_size": 128}
FP8_BY_BLOCK = FORMATS["fp8 by block"] | {"weight_block_size": [128, 128]}
# Each is a config, and any --quantization.
METHODS = {
    "fp8-dynamic": (None, "w8a8_fp8"),
    "fp8-static": (FORMATS["fp8 by tensor"], "w8a8_fp8"),
    "fp8-block": (FP8_BY_BLOCK, "w8a8_fp8"),
    "fp8-weight-only": (None, "w8a16_fp8"),
    "fp8-block-weight-only": (FP8_BY_BLOCK, "w8a16_fp8"),
    "int8-dynamic": (INT8_DYNAMIC, None),
    "int8-static": (INT8_STATIC, None),
    "w8a16": (FORMATS["gptq 8 bits"] | GROUPS | {"desc_act": False}, None),
    "awq": (FORMATS["awq"] | GROUPS, None),
    "gptq-act-order": (FORMATS["gptq reordered"] | GROUPS, None),
    "nvfp4": (FORMATS["modelopt nvfp4"], None),
    "mxfp4": (FORMATS["mxfp4"], None),
}
# Each of these steps' sizes has kernels of its own.
WORKLOADS = {
    "prefill": [ask(random_prompt(300, 0), 0, prompt_from=0)],
    "batch": [ask(random_prompt(4, seed), 12, temperature=1.0, seed=seed) for seed in range(12)],
    "lone": [ask(random_prompt(4, 0), 100, temperature=1.0, seed=0)],
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"), "qwen3", **SHAPE | {"num_hidden_layers": 2})


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    """Each token takes all experts.

    A near tie between two would fall either way, and attention would carry that to later tokens.
    """
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    sizes["num_hidden_layers"] = 2
    return save_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", **SHAPE | sizes)


def save_unclipped(model, folder, config):
    """As `save_quantized`, with static scales so wide that clipping hides no other error."""

    def widen(tensors):
        tensors.update({name: 3 * t for name, t in tensors.items() if name.endswith("input_scale")})

    packed, plain = save_quantized(model, folder, config)
    edit_tensors(packed, widen)
    return packed, plain


def errors_at(reference, tokens, entries, first):
    """Returns how far the top logprobs of positions from `first` on are from the reference's."""
    table = reference.logits(tokens)[first:-1].log_softmax(1)
    truth = table.gather(1, torch.tensor([entry.top_ids for entry in entries]))
    return (torch.tensor([entry.top_logprobs for entry in entries]) - truth).abs().flatten()


def errors_of(engine, yardstick, reference, requests):
    """Returns the engine's errors, and the yardstick's on the same tokens."""
    ours = []
    theirs = []
    for fields, reply in zip(requests, generate(engine, requests), strict=True):
        tokens = fields["prompt"] + reply.tokens
        entries = reply.prompt_logprobs + reply.output_logprobs
        first = len(tokens) - 1 - len(entries)
        scoring = fields | ask(tokens, 0) | {"logprob_options": LogprobOptions(TOP_LOGPROBS, first)}
        (scored,) = generate(yardstick, [scoring])
        ours.append(errors_at(reference, tokens, entries, first))
        theirs.append(errors_at(reference, tokens, scored.prompt_logprobs, first))
    return torch.cat(ours), torch.cat(theirs)


def assert_errs_as_its_format(packed, reference, fields=(), **options):
    engine = start_engine(packed, device=DEVICE, **SIZES | options)
    yardstick = start_engine(packed, **SIZES | options)
    ratios = []
    for name, requests in WORKLOADS.items():
        logprob_options = LogprobOptions(TOP_LOGPROBS, requests[0]["logprob_options"].prompt_from)
        requests = [one | dict(fields) | {"logprob_options": logprob_options} for one in requests]
        ours, theirs = errors_of(engine, yardstick, reference, requests)
        ratios += [float(ours.quantile(share) / theirs.quantile(share)) for share in QUANTILES]
        print(f"{name}: median error {ours.median():.4f}, the format's {theirs.median():.4f}")
    assert all(ratio < MARGIN for ratio in ratios), ratios


@pytest.mark.parametrize("name", METHODS)
def test_dense(dense, tmp_path, name):
    config, flag = METHODS[name]
    packed, plain = save_unclipped(dense, tmp_path, config)
    reference = Reference(plain, device=DEVICE)
    assert_errs_as_its_format(packed, reference, flags={"quantization": flag})


@pytest.mark.parametrize("name", [name for name in METHODS if name != "gptq-act-order"])
def test_experts(with_experts, tmp_path, name):
    config, flag = METHODS[name]
    packed, plain = save_unclipped(with_experts, tmp_path, config)
    reference = Reference(plain, device=DEVICE)
    assert_errs_as_its_format(packed, reference, flags={"quantization": flag})


def test_an_adapter(dense, tmp_path):
    packed, plain = save_quantized(dense, tmp_path, None)
    adapter = save_adapter(dense, tmp_path / "adapter", strength=0.06, target_modules="all-linear")
    identity = Identity(adapter=store_adapter(packed, adapter, tmp_path / "store"))
    assert_errs_as_its_format(
        packed,
        adapted(plain, adapter, device=DEVICE),
        {"identity": identity},
        flags={"quantization": "w8a8_fp8"},
        adapters=AdapterConfig(str(tmp_path / "store")),
    )
