"""/generate, against `transformers`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import END

IDS = list(range(100, 130))
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


def generate(server, params=None, **body):
    return server.post("/generate", sampling_params=GREEDY | (params or {}), **body)


def test_reply(server, tokenizer, reference):
    reply = generate(
        server, text="The dog", rid="mine", model=None, log_metrics=True, background=False
    )
    ids, meta = tokenizer.encode("The dog"), reply["meta_info"]
    assert reply["output_ids"] == reference.greedy(ids, 8)
    assert reply["text"] == tokenizer.decode(reply["output_ids"], skip_special_tokens=True)
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", len(ids), 8)
    assert meta["finish_reason"] == {"type": "length", "length": 8}
    assert (meta["weight_version"], meta["e2e_latency"] > 0) == ("default", True)
    assert not any("logprobs" in key for key in meta)


def test_the_stopping_token_is_in_the_ids_but_not_the_text(server):
    reply = generate(server, {"ignore_eos": False, "logit_bias": {END: 100}}, input_ids=IDS)
    assert (reply["output_ids"], reply["text"]) == ([END], "")
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": END}


@pytest.mark.parametrize("start", [-1, 0, 17, 29, 30])
def test_logprobs(server, reference, start):
    fields = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}
    reply = generate(server, input_ids=IDS, logprob_start_len=start, **fields)
    meta, expected = reply["meta_info"], reference.logprobs(IDS + reply["output_ids"]).tolist()
    shown = IDS[start:] if start >= 0 else []
    assert [token for _, token, _ in meta["input_token_logprobs"]] == shown
    logprobs = [logprob for logprob, _, _ in meta["input_token_logprobs"]]
    assert logprobs == pytest.approx([None, *expected[start:29]] if shown else [], abs=1e-3)
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [None, *[2] * 29][
        : len(shown)
    ]
    assert [logprob for logprob, _, _ in meta["output_token_logprobs"]] == pytest.approx(
        expected[29:], abs=1e-3
    )
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert all(isinstance(text, str) for _, _, text in meta["output_token_logprobs"])


def test_a_stream_is_cumulative(server):
    body = {"input_ids": IDS, "return_logprob": True, "logprob_start_len": 0}
    params = {"max_new_tokens": 60, "stream_interval": 7}
    full = generate(server, params, **body)
    stream = generate(server, params, stream=True, **body)
    assert len(stream) <= 10
    for event in stream:
        meta = event["meta_info"]
        assert full["text"].startswith(event["text"])
        assert event["output_ids"] == full["output_ids"][: meta["completion_tokens"]]
        assert len(meta["output_token_logprobs"]) == meta["completion_tokens"]
        assert len(meta["input_token_logprobs"]) == len(IDS)
        assert (meta["finish_reason"] is None) == (event is not stream[-1])
    assert stream[-1]["text"] == full["text"]


def test_a_batch_is_flat_and_takes_values_for_each_prompt(server, reference):
    params = [GREEDY | {"n": 2}, GREEDY | {"n": 2, "max_new_tokens": 3}]
    body = {"input_ids": [IDS, IDS[:5]], "sampling_params": params, "return_logprob": [False, True]}
    replies = server.post("/generate", rid=["a", "b"], **body)
    expected = [reference.greedy(IDS, 8)] * 2 + [reference.greedy(IDS[:5], 3)] * 2
    assert [reply["output_ids"] for reply in replies] == expected
    assert [reply["meta_info"]["id"] for reply in replies] == ["a_0", "a_1", "b_0", "b_1"]
    assert ["output_token_logprobs" in r["meta_info"] for r in replies] == [
        False,
        False,
        True,
        True,
    ]
    last = {
        event["index"]: event["output_ids"]
        for event in server.post("/generate", stream=True, **body)
    }
    assert last == dict(enumerate(expected))


def test_default_and_null_lengths(server):
    def length(**params):
        body = {"input_ids": IDS, "sampling_params": {"ignore_eos": True, "top_k": None, **params}}
        return server.post("/generate", **body)["meta_info"]["completion_tokens"]

    assert [length(), length(max_new_tokens=None), length(max_new_tokens=0)] == [128, 482, 0]


def test_live_requests_may_share_an_id_and_a_seed(server):
    params = {"temperature": 1, "sampling_seed": 7, "max_new_tokens": 60}
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda _: generate(server, params, input_ids=IDS, rid="same"), range(4))
        )
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 1


def test_information(server):
    model, info = (server.http.get(path).json() for path in ("/get_model_info", "/get_server_info"))
    assert (model["served_model_name"], model["architectures"]) == (
        "org/tiny",
        ["LlamaForCausalLM"],
    )
    assert model["quantization_methods"] == []
    assert (info["dtype"], info["tp_size"], info["disaggregation_mode"]) == ("float32", 1, "null")
    assert (
        info["max_total_num_tokens"] == info["internal_states"][0]["memory_usage"]["token_capacity"]
    )
    assert "test-key" not in str(info) + server.log
    assert "/generate" in server.http.get("/openapi.json").json()["paths"]
