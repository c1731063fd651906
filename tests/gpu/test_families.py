"""Families, drafts, media and the other features on the tuned path, with graphs."""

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
from tests.support.media import MediaModel, media_requests, prompts
from tests.support.models import Reference, save_model

FAST = {"device": "cuda", "slots": 8, "step_tokens": 100}
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
WIDE = SHAPE | {"head_dim": 64}
LATENT = SHAPE | {"num_key_value_heads": 4, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
LATENT |= {"moe_intermediate_size": 128, "q_lora_rank": 64}
FAMILIES = {
    "gemma2": WIDE,
    "gemma3": WIDE,
    "phi3": SHAPE,
    "stablelm in parallel": SHAPE,
    "olmo2": SHAPE,
    "smollm3": SHAPE,
    "qwen2 moe": SHAPE,
    "granite moe": SHAPE,
    "deepseek v3": LATENT,
    "gpt-oss": WIDE,
    "starcoder2": SHAPE,
}


def crowd(**more):
    stem = random_prompt(9, 0) * 40
    return [ask([*stem[: 70 * i], i], 30, prompt_from=[None, 0][i % 2]) | more for i in range(6)]


def assert_as_near_as_bfloat16(folder, asks, replies):
    """By quantiles, since a near tie between experts falls either way."""
    exact, rounded = (Reference(folder, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    ours, theirs = [], []
    for fields, reply in zip(asks, replies, strict=True):
        tokens, count = fields["prompt"] + reply.tokens, len(reply.logprobs)
        truth = exact.logprobs(tokens)[-count:]
        ours.append((torch.tensor(reply.logprobs) - truth).abs())
        theirs.append((rounded.logprobs(tokens)[-count:] - truth).abs())
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    for share in 0.5, 0.9:
        assert ours.quantile(share) < 1.5 * theirs.quantile(share)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_kind_of_layer(name, tmp_path):
    save_family(tmp_path, name, **FAMILIES[name])
    engine, asks = start_engine(tmp_path, **FAST), crowd()
    replies = generate(engine, asks, steps_between=2) + generate(engine, asks)
    assert_as_near_as_bfloat16(tmp_path, asks * 2, replies)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE3", "NEXTN"])
def test_drafts(algorithm, tmp_path):
    main, draft = tmp_path / "main", {"STANDALONE": "main", "EAGLE3": "head"}.get(algorithm)
    if algorithm == "NEXTN":
        add_mtp(main, save_family(main, "deepseek v3", **LATENT).model)
    else:
        save_model(main, "mistral", sliding_window=50, num_hidden_layers=8, **WIDE)
        save_eagle(tmp_path / "head", hidden=256, head_dim=64)
    engine, asks = start_engine(main, algorithm, draft and tmp_path / draft, **FAST), crowd()
    replies = generate(engine, asks, steps_between=2)
    assert sum(reply.drafts for reply in replies)
    assert_as_near_as_bfloat16(main, asks, replies)


@pytest.mark.parametrize("kind", ["llava next", "smolvlm", "qwen vl", "qwen audio"])
def test_media(kind, tmp_path):
    model = MediaModel(tmp_path, kind, SHAPE)
    asks = list(media_requests(tmp_path, model))
    replies = generate(start_engine(tmp_path, **FAST | {"step_tokens": 20}), asks)
    for (text, items), fields, reply in zip(prompts(model), asks, replies, strict=True):
        logits = model.logits(model.inputs(text, items), reply.tokens)
        logits[:, [*fields["sampling"].logit_bias]] -= 1e4
        truth = logits.log_softmax(1)[range(len(logits)), reply.tokens]
        assert (torch.tensor(reply.logprobs) - truth).abs().mean() < 0.05


def test_masks_embeddings_and_hidden_states(tmp_path):
    folder, prompt = save_model(tmp_path, **WIDE), random_prompt(150, 0)
    grammars, spellings = grammar_config(folder, tmp_path)
    reference = Reference(folder)
    vectors = reference.model.get_input_embeddings().weight.data[prompt].numpy().tobytes()
    given = ask([0] * len(prompt), 1) | {"embeddings": vectors, "hidden_from": 0}
    ruled = ask([5], 40, stop_ids=ENDS, temperature=1.0) | constrained("regex", pattern="[0-9]{12}")
    embedded, masked = generate(start_engine(folder, grammars=grammars, **FAST), [given, ruled])
    states = torch.frombuffer(bytearray(embedded.hidden), dtype=torch.float32).view(len(prompt), -1)
    expected = reference.hidden_states(prompt)
    assert (states - expected).norm() < 0.03 * expected.norm()
    text = b"".join(spellings[token] for token in masked.tokens)
    assert (text.isdigit(), len(text)) == (True, 12)


@pytest.mark.parametrize("options", [{"flags": {"quantization": "fp8"}}, {"kv_dtype": "fp8_e4m3"}])
def test_fp8_errs_as_much_as_on_the_cpu(options, tmp_path):
    folder, asks = save_model(tmp_path, **WIDE), [ask(random_prompt(300, 0), 0, prompt_from=0)]
    ours, theirs = (generate(start_engine(folder, **options | on), asks)[0] for on in (FAST, {}))
    truth = Reference(folder).logprobs(asks[0]["prompt"])
    ours, theirs = ((torch.tensor(reply.logprobs) - truth).abs().mean() for reply in (ours, theirs))
    assert 0.7 < ours / theirs < 1.3
