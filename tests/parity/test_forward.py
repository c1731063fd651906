"""In float32, the engine's tokens equal `transformers`' and its logprobs agree within 1e-3."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from appliance.models.decoder import Decoder
from appliance.protocol.output import FinishReason
from tests.support.engine import (
    ask,
    assert_equal_to_reference,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.models import Reference, save_model

ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 10000.0}
MODELS = {
    "llama": {},
    "tied and sharded": {"tie_word_embeddings": True, "shard_size": "100KB"},
    "biases and wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "no grouped queries": {"num_key_value_heads": 4},
    "bfloat16 file": {"dtype": torch.bfloat16},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "llama3 rope": {
        "rope_parameters": ORIGINAL
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "yarn": {"rope_parameters": ORIGINAL | {"rope_type": "yarn", "factor": 8.0}},
    "yarn with options": {
        "rope_parameters": ORIGINAL
        | {"rope_type": "yarn", "factor": 8.0, "beta_fast": 8.0, "beta_slow": 2.0}
        | {"truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
    },
    "qwen2": {"kind": "qwen2"},
    "qwen3": {"kind": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model(name, tmp_path):
    folder = save_model(tmp_path, **MODELS[name])
    requests = [ask(random_prompt(150, 0), 12, prompt_from=0), ask(random_prompt(1, 1), 20)]
    assert_equal_to_reference(Reference(folder), requests, generate(start_engine(folder), requests))


def mixed_requests():
    prefix = random_prompt(90, 99)
    return [
        ask(prefix[: 7 * i] + random_prompt(1 + 5 * i % 23, i), 40, prompt_from=[None, 0, i][i % 3])
        for i in range(13)
    ]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    "options",
    [{}, {"slots": 1}, {"step_tokens": 3}, {"max_total_tokens": 256}, {"share_prefixes": False}],
    ids=["batched", "alone", "tiny chunks", "tiny pool", "no cache"],
)
def test_whatever_the_batch_and_the_cache_hold(tiny, options, depth):
    engine = start_engine(tiny, depth=depth, **options)
    reference = Reference(tiny)
    requests = mixed_requests()
    cold = generate(engine, requests, steps_between=1)
    warm = generate(engine, requests)
    assert_equal_to_reference(reference, requests, cold)
    assert_equal_to_reference(reference, requests, warm)
    assert any(reply.last.preemptions for reply in cold) == ("max_total_tokens" in options)
    assert any(reply.last.cached_tokens for reply in warm) != ("share_prefixes" in options)


@pytest.mark.parametrize("slots", [3, 200])
def test_only_a_rows_last_token_ends_the_last_layer(tiny, slots, monkeypatch):
    engine = start_engine(tiny, slots=slots, step_tokens=300)
    kept = []  # The number of tokens that each pass ends with.
    forward = Decoder.forward

    def watched(*arguments):
        hidden = forward(*arguments)
        kept.append(len(hidden))
        return hidden

    monkeypatch.setattr(Decoder, "forward", watched)
    # With many slots, one step has more rows than are kept.
    requests = [ask(random_prompt(400 if i < 2 else 2, i), 3) for i in range(min(slots, 150))]
    requests[1] = ask(random_prompt(9, 1), 3) if slots > 3 else requests[1]
    assert_equal_to_reference(Reference(tiny), requests[:9], generate(engine, requests)[:9])
    assert (kept[0], max(kept)) == ((128, 184) if slots > 3 else (4, 4))  # One row is padding.


def test_a_request_may_fill_the_context_exactly(tiny):
    requests = [ask(random_prompt(500, 0), 12), ask(random_prompt(512, 1), 0, prompt_from=0)]
    replies = generate(start_engine(tiny, max_total_tokens=512, depth=2), requests)
    assert_equal_to_reference(Reference(tiny), requests, replies)


def test_a_model_that_gives_nan_scores_no_prompt(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "nan")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][9] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    bad, good = generate(
        start_engine(folder), [ask([5, 9, 5, 5], 0, prompt_from=0), ask([5, 6], 3)]
    )
    assert (bad.last.finish, bad.prompt_logprobs) == (FinishReason.ERROR, [])
    assert good.tokens == Reference(tiny).greedy([5, 6], 3)


@pytest.mark.parametrize("old_spelling", [False, True])
def test_an_override_of_rope_keeps_what_it_does_not_name(tiny, tmp_path, old_spelling):
    config = json.loads((tiny / "config.json").read_text())
    del config["rope_parameters"]
    theta = {"rope_theta": 1e6, "rope_scaling": None}
    config |= (
        theta if old_spelling else {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}
    )
    (tmp_path / "config.json").write_text(json.dumps(config))

    def rope(**changes):
        settings = Settings(json_model_override_args=changes, skip_tokenizer_init=True)
        spec = read_model(str(tmp_path), settings)[0].spec
        return spec.ropes[0].kind, spec.ropes[0].theta, spec.max_positions

    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert rope() == ("default", 1e6, 512)
    assert rope(rope_scaling=yarn) == rope(rope_parameters=yarn) == ("yarn", 1e6, 2048)
    assert rope(rope_theta=5e5) == ("default", 5e5, 512)
