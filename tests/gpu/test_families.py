"""Families, drafts, media and the other features on the CUDA kernels, with graphs."""

import pytest
import torch

from tests.support.drafters import add_mtp, save_eagle
from tests.support.engine import (
    ENDS,
    ask,
    constrained,
    generate,
    grammar_config,
    random_prompt,
    start_engine,
)
from tests.support.families import save_family
from tests.support.gpu import assert_as_near_as_bfloat16
from tests.support.media import media_requests, prompts
from tests.support.models import Reference, save_model
from tests.support.vision import media_model

ON_GPU = {"device": "cuda", "slots": 8, "step_tokens": 100}
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
WIDE = SHAPE | {"head_dim": 64}
MLA = SHAPE | {"num_key_value_heads": 4, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
MLA |= {"moe_intermediate_size": 128, "q_lora_rank": 64}
GEMMA4 = SHAPE | {"head_dim": 256, "global_head_dim": 512}
FAMILIES = {
    "gemma2": WIDE,
    "gemma3": WIDE,
    "gemma4": GEMMA4,
    "gemma4 small": GEMMA4 | {"hidden_size_per_layer_input": 64},
    "gemma4 moe": GEMMA4 | {"moe_intermediate_size": 128},
    "ministral3": WIDE,
    "muse glimmer": WIDE,
    "glm-4.7-flash": MLA,
    "kimi k2.5": MLA,
    "minimax m2": WIDE | {"rotary_dim": 32},
    "phi3": SHAPE,
    "stablelm in parallel": SHAPE,
    "olmo2": SHAPE,
    "smollm3": SHAPE,
    "qwen2 moe": SHAPE,
    "granite moe": SHAPE,
    "deepseek v3": MLA,
    "gpt-oss": WIDE,
    "starcoder2": SHAPE,
    "olmoe": SHAPE | {"num_key_value_heads": 4},
}


def mixed_requests():
    prefix = random_prompt(9, 0) * 40
    return [ask([*prefix[: 70 * i], i], 30, prompt_from=[None, 0][i % 2]) for i in range(6)]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_kind_of_layer(name, tmp_path):
    save_family(tmp_path, name, **FAMILIES[name])
    engine = start_engine(tmp_path, **ON_GPU)
    requests = mixed_requests()
    replies = generate(engine, requests, steps_between=2) + generate(engine, requests)
    assert_as_near_as_bfloat16(tmp_path, requests * 2, replies)
    assert engine.runner.stage.graphs.sizes.decode


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE3", "NEXTN"])
def test_drafts(algorithm, tmp_path):
    main = tmp_path / "main"
    draft = {"STANDALONE": main, "EAGLE3": tmp_path / "head"}.get(algorithm)
    if algorithm == "NEXTN":
        add_mtp(main, save_family(main, "deepseek v3", **MLA).model)
    else:
        save_model(main, "mistral", sliding_window=50, num_hidden_layers=8, **WIDE)
        save_eagle(tmp_path / "head", hidden=256, head_dim=64)
    engine = start_engine(main, algorithm, draft, **ON_GPU)
    requests = mixed_requests()
    replies = generate(engine, requests, steps_between=2)
    assert sum(reply.drafts for reply in replies)
    assert_as_near_as_bfloat16(main, requests, replies)


MEDIA = dict.fromkeys(["llava next", "smolvlm", "qwen vl", "qwen audio"], SHAPE) | {
    "qwen3 vl": WIDE,
    "qwen3 vl moe": WIDE | {"moe_intermediate_size": 192},
    "qwen3.5": WIDE | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "gemma3": WIDE,
    "gemma4 small": FAMILIES["gemma4 small"],
    "gemma4 moe": FAMILIES["gemma4 moe"],
    "gemma4 unified": GEMMA4,
    "mistral3": WIDE,
}


@pytest.mark.parametrize("kind", MEDIA)
def test_media(kind, tmp_path):
    model = media_model(tmp_path, kind, MEDIA[kind])
    requests = list(media_requests(tmp_path, model))
    replies = generate(start_engine(tmp_path, **ON_GPU | {"step_tokens": 20}), requests)
    inputs = [model.inputs(text, items) for text, items in prompts(model)]

    def reference_logprobs():
        tops = []
        for given, fields, reply in zip(inputs, requests, replies, strict=True):
            logits = model.logits(given, reply.tokens).float()
            logits[:, [*fields["sampling"].logit_bias]] -= 1e4
            top_ids = torch.tensor([token.top_ids for token in reply.output_logprobs])
            tops.append(logits.log_softmax(1).gather(1, top_ids))
        return torch.cat(tops)

    truth = reference_logprobs()
    for parameter in model.model.parameters():  # RoPE's frequencies stay, as when it is loaded so.
        parameter.data = parameter.data.bfloat16()
    with torch.autocast("cpu"):
        theirs = (reference_logprobs() - truth).abs().mean()
    ours = torch.tensor([t.top_logprobs for reply in replies for t in reply.output_logprobs])
    error = (ours - truth).abs().mean()
    print(f"Mean error: {error:.4f}, and that of transformers in bfloat16: {theirs:.4f}")
    assert error < 1.5 * theirs


def test_masks_embeddings_and_hidden_states(tmp_path):
    folder = save_model(tmp_path, **WIDE)
    prompt = random_prompt(150, 0)
    grammars, token_bytes = grammar_config(folder, tmp_path)
    reference = Reference(folder)
    vectors = reference.model.get_input_embeddings().weight.data[prompt].numpy().tobytes()
    with_embeddings = ask([0] * len(prompt), 1) | {"embeddings": vectors, "hidden_from": 0}
    with_regex = ask([5], 40, stop_ids=ENDS, temperature=1.0) | constrained(
        "regex", pattern="[0-9]{12}"
    )
    embedded, masked = generate(
        start_engine(folder, grammars=grammars, **ON_GPU), [with_embeddings, with_regex]
    )
    states = torch.frombuffer(bytearray(embedded.hidden), dtype=torch.float32).view(len(prompt), -1)
    expected = reference.hidden_states(prompt)
    assert (states - expected).norm() < 0.03 * expected.norm()
    text = b"".join(token_bytes[token] for token in masked.tokens)
    assert text.isdigit()
    assert len(text) == 12


@pytest.mark.parametrize("options", [{"flags": {"quantization": "fp8"}}, {"kv_dtype": "fp8_e4m3"}])
def test_fp8_errs_as_much_as_on_the_cpu(options, tmp_path):
    folder = save_model(tmp_path, **WIDE)
    prompt = random_prompt(300, 0)
    truth = Reference(folder).logprobs(prompt)

    def mean_error(**device_options):
        engine = start_engine(folder, **options | device_options)
        (reply,) = generate(engine, [ask(prompt, 0, prompt_from=0)])
        return (torch.tensor(reply.logprobs) - truth).abs().mean()

    assert 0.7 < mean_error(**ON_GPU) / mean_error() < 1.3
