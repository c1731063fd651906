"""Adapters against PEFT, in batches that mix more of them than the device holds."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from admin.adapters.peft_config import AdapterError
from appliance.config.engine import AdapterConfig
from appliance.protocol.request import Identity
from tests.support.adapters import OPTIONS, adapted, edit, save_adapter, store_adapter
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.models import SMOL, save_model
from tests.support.server import Server, endless_body, send_and_hold


@pytest.mark.parametrize(
    ("kind", "tied", "names"),
    [
        ("llama", True, list(OPTIONS)),
        ("qwen2", False, ["everything", "tied"]),
        ("qwen3", True, ["everything"]),
    ],
)
def test_each_option_equals_peft(tmp_path, kind, tied, names):
    base = save_model(tmp_path / "base", kind, tie_word_embeddings=tied)
    store = tmp_path / "store"
    folders = [save_adapter(base, tmp_path / n, seed, **OPTIONS[n]) for seed, n in enumerate(names)]
    digests = [store_adapter(base, folder, store) for folder in folders] + [""]
    config = AdapterConfig(str(store), max_rank=40, slots=3, max_on_host=2)
    engine = start_engine(base, adapters=config, step_tokens=50, depth=2, max_total_tokens=256)
    prefix = random_prompt(37, 0)  # The same for all, so that a cache blind to adapters would show.
    requests = [
        ask(prefix + random_prompt(3, turn), 12, prompt_from=0 if turn else None)
        | {"identity": Identity(adapter=digest)}
        for turn in range(2)
        for digest in digests
    ]
    replies = generate(engine, requests)
    plain = adapted(base, None)
    for index, folder in enumerate([*folders, None]):
        reference = adapted(base, folder)
        for fields, reply in list(zip(requests, replies, strict=True))[index :: len(digests)]:
            tokens = fields["prompt"] + reply.tokens
            count = len(reply.logprobs)
            expected = reference.logprobs(tokens)[-count:]
            assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4), folder
            assert not folder or (plain.logprobs(tokens)[-count:] - expected).abs().max() > 1e-2


def test_adapters_reach_the_few_tokens_that_end_the_last_layer(tiny, tmp_path):
    folders = [save_adapter(tiny, tmp_path / str(i), i, **OPTIONS["all-linear"]) for i in range(2)]
    digests = [store_adapter(tiny, folder, tmp_path / "store") for folder in folders]
    engine = start_engine(tiny, adapters=AdapterConfig(str(tmp_path / "store")), slots=3)
    for turn in range(2):  # In the second, both are loaded and all three share a step.
        requests = [
            ask(random_prompt(20, turn), 1) | {"identity": Identity(adapter=digest)}
            for digest in ["", *digests]
        ]
        replies = generate(engine, requests)
    for folder, fields, reply in zip([None, *folders], requests, replies, strict=True):
        expected = adapted(tiny, folder).logprobs(fields["prompt"] + reply.tokens)[-1:]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


REFUSED = {
    "use_dora": True,
    "bias": "all",
    "lora_bias": True,
    "modules_to_save": ["lm_head"],
    "trainable_token_indices": [5],
    "init_lora_weights": "pissa",
    "layer_replication": [[0, 2], [0, 2]],
    "alora_invocation_tokens": [5],
    "target_parameters": ["mlp.up_proj.weight"],
    "use_qalora": True,
    "task_type": "SEQ_CLS",
    "peft_type": "IA3",
    "megatron_config": {"a": 1},
    "use_bdlora": {"nblocks": 2},
    "arrow_config": {"top_k": 2},
    "monteclora_config": {"num_samples": 2},
    "kasa_config": {"beta": 1},
    "an_option_of_next_year": True,
}
TRAINING_ONLY = (
    "auto_mapping peft_version base_model_name_or_path revision inference_mode megatron_core "
    "loftq_config eva_config corda_config astra_config lora_ga_config velora_config "
    "qalora_group_size runtime_config"
)


def test_every_other_option_is_refused_by_name(tiny, tmp_path):
    computed = {name for options in OPTIONS.values() for name in options}
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert known <= computed | REFUSED.keys() | set(TRAINING_ONLY.split())
    folder = save_adapter(tiny, tmp_path / "adapter")
    plain = (folder / "adapter_config.json").read_text()
    for name, value in REFUSED.items():
        with pytest.raises(AdapterError, match=name):
            store_adapter(tiny, edit(folder, **{name: value}), tmp_path / "store")
        (folder / "adapter_config.json").write_text(plain)
    assert not list((tmp_path / "store").iterdir())


@pytest.mark.long
def test_a_real_model_equals_peft_beside_aborts_and_after_a_restart(tmp_path):
    names = list(OPTIONS)
    prompt = random_prompt(24, 0)
    expected = {}
    for seed, name in enumerate(names):
        save_adapter(SMOL, tmp_path / name, seed, strength=0.02, **OPTIONS[name])

    def score(name):
        params = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
        doomed = {"input_ids": prompt, "sampling_params": params | {"max_new_tokens": 4000}}
        with send_and_hold(
            server, endless_body(lora_path=name) | doomed | {"stream": True}
        ) as held:
            held.recv(1)
        body = {"input_ids": prompt, "sampling_params": params, "lora_path": name}
        meta = server.post("/generate", **body, return_logprob=True, logprob_start_len=0)[
            "meta_info"
        ]
        return meta["input_token_logprobs"] + meta["output_token_logprobs"]

    for is_restart in False, True:
        flags = "--max-loras-per-batch", 2, "--import-root", tmp_path
        with Server(SMOL, tmp_path / "server", *flags) as server:
            for name in [] if is_restart else names:
                server.create("/adapters", name=name, source=name)
            with ThreadPoolExecutor(8) as pool:
                results = dict(zip([*names, None], pool.map(score, [*names, None]), strict=True))
            server.wait_until_idle()
        for name, triples in results.items():
            logprobs, tokens, _ = zip(*triples, strict=True)
            if name not in expected:
                expected[name] = adapted(SMOL, name and tmp_path / name).logprobs(list(tokens))
            error = (torch.tensor(logprobs[1:]) - expected[name]).abs().max()
            print(f"{name}: {error:.1e}")
            assert error < 1e-3, name
            assert not name or triples != results[None]
