"""SGLang's API beyond plain generation, against `transformers`."""

import torch

from tests.support.engine import random_prompt
from tests.support.models import BOS
from tests.support.server import bearer

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=2e-4, rtol=1e-4)


def is_refused(server, path, field, **body):
    response = server.http.post(path, json=body)
    return response.status_code == 400 and field in response.json()["message"]


def test_embeddings_in_place_of_tokens(server, reference):
    prompts = [random_prompt(40, seed) for seed in (1, 2)]
    vectors = [reference.model.get_input_embeddings().weight[p].tolist() for p in prompts]
    for cached in 0, 39:
        replies = server.post("/generate", input_embeds=vectors, sampling_params=GREEDY)
        assert [r["output_ids"] for r in replies] == [reference.greedy(p, 6) for p in prompts]
        assert [r["meta_info"]["cached_tokens"] for r in replies] == [cached] * 2
    alone = server.post("/generate", input_embeds=vectors[0], sampling_params=GREEDY)
    assert alone["output_ids"] == replies[0]["output_ids"]
    for bad in (
        [],
        [[]],
        [[1.0] * 63],
        [[1e9] * 64],
        [[None] * 64],
        [["x"] * 64],
        [1.0] * 64,
        [[[]]],
    ):
        assert is_refused(server, "/generate", "input_embeds", input_embeds=bad), bad


def test_hidden_states(server, reference):
    prompt = random_prompt(20, 3)
    for _ in "cold", "warm":
        reply = server.post(
            "/generate", input_ids=prompt, sampling_params=GREEDY, return_hidden_states=True
        )
        first, *steps = reply["meta_info"]["hidden_states"]
        expected = reference.hidden_states(prompt + reply["output_ids"][:-1])
        assert (len(first), len(steps)) == (20, 5)
        assert_close(first + steps, expected)
    fields = {"prompt": prompt, "temperature": 0, "max_tokens": 6, "return_hidden_states": True}
    assert_close(
        server.post("/v1/completions", **fields)["choices"][0]["hidden_states"], expected[-1]
    )
    assert_close(
        server.post("/v1/completions", **fields, stream=True)[-1]["choices"][0]["hidden_states"],
        expected[-1],
    )


def test_logprobs_of_named_ids(server, reference):
    prompts, ids = [random_prompt(9, 4), random_prompt(5, 5)], [[7, 300, 7], [11]]
    fields = {"return_logprob": True, "logprob_start_len": 0, "sampling_params": GREEDY}
    replies = server.post("/generate", input_ids=prompts, token_ids_logprob=ids, **fields)
    for prompt, named, reply in zip(prompts, ids, replies, strict=True):
        meta = reply["meta_info"]
        first, *rows = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
        expected = reference.logits(prompt + reply["output_ids"][:-1]).log_softmax(-1)[:, named]
        assert (first, [token for _, token, _ in rows[0]]) == (None, named)
        assert_close([[logprob for logprob, _, _ in row] for row in rows], expected)
    assert is_refused(server, "/generate", "token_ids_logprob", text="a", token_ids_logprob=[384])


def test_scores(server, reference, tokenizer):
    labels = [5, 9, 200]

    def expected(ids):
        return reference.logits(ids)[-1].softmax(-1)[labels]

    reply = server.post(
        "/v1/score", query="The ", items=["dog", "fox runs"], label_token_ids=labels
    )
    texts = [tokenizer.encode(text) for text in ("The dog", "The fox runs")]
    assert_close(reply["scores"], torch.stack([*map(expected, texts)]))
    assert (reply["object"], reply["usage"]["total_tokens"]) == ("scoring", sum(map(len, texts)))
    fields = {"label_token_ids": labels, "apply_softmax": True, "item_first": True}
    (row,) = server.post("/v1/score", query=[4], items=[[6, 7]], **fields)["scores"]
    assert_close(row, expected([6, 7, 4]) / expected([6, 7, 4]).sum())
    assert is_refused(server, "/v1/score", "items", query="a", items=[[1]], label_token_ids=[1])
    assert is_refused(
        server, "/v1/score", "label_token_ids", query="a", items="b", label_token_ids=[-1]
    )


def test_stop_patterns(server):
    def say(text, **params):
        params |= {"regex": text, "temperature": 0}
        body = {"text": "A", "sampling_params": params}
        streamed = server.post("/generate", stream=True, **body)
        assert all(streamed[-1]["text"].startswith(event["text"]) for event in streamed)
        return streamed[-1]["text"]

    assert (
        say("no 12 or 345 here", stop_regex=[r"\d{3}", "[a-f]{8}-[a-f]{40}-[a-f]{40}-(x{12}){2}"])
        == "no 12 or "
    )
    assert say("no 12 or 345 here", stop_regex=r"(?<=or )\d\d", no_stop_trim=True) == "no 12 or 34"
    whole = server.post("/v1/completions", prompt="A", seed=5, max_tokens=40)["choices"][0]["text"]
    (cut,) = server.post(
        "/v1/completions", prompt="A", seed=5, max_tokens=40, stop_regex="[A-Za-z].."
    )["choices"]
    assert whole.startswith(cut["text"] + cut["matched_stop"]) and cut["finish_reason"] == "stop"
    slow = {"regex": "a{60}", "stop_regex": r"(a|aa)+\1{2}b|(a|a?)+c"}
    assert is_refused(server, "/generate", "too long to match", text="A", sampling_params=slow)


def test_sessions(server, reference):
    name = server.post("/open_session", capacity_of_str_len=1000)
    assert is_refused(server, "/open_session", "open already", session_id=name)

    def turn(new, history, **params):
        fields = {"sampling_params": GREEDY, "session_params": {"id": name} | params}
        reply = server.post("/generate", input_ids=[BOS, *new], **fields)
        prompt = (history or [BOS]) + new
        assert reply["output_ids"] == reference.greedy(prompt, 6)
        assert reply["meta_info"]["prompt_tokens"] == len(prompt)
        return reply["meta_info"]["id"], prompt + reply["output_ids"]

    def is_known(rid):
        body = {"text": "a", "sampling_params": GREEDY, "session_params": {"id": name, "rid": rid}}
        return not is_refused(server, "/generate", "session_params", **body)

    root, tokens = turn([5, 6, 7], [])
    branch, longer = turn([8], tokens, rid=root)
    leaf, _ = turn([9], longer, rid=branch)
    turn([8], tokens[:4], rid=root, drop_previous_output=True)
    turn([8], tokens[:2], rid=root, offset=2)
    too_long = {
        "input_ids": [5] * 510,
        "session_params": {"id": name, "rid": root, "replace": True},
    }
    assert is_refused(server, "/generate", "context", **too_long) and is_known(leaf)
    turn([10], tokens, rid=root, replace=True)
    assert [*map(is_known, [root, branch, leaf, "other"])] == [True, False, False, False]
    reply = server.post(
        "/v1/completions", prompt=[8], max_tokens=1, session_params={"id": name, "rid": root}
    )
    assert reply["usage"]["prompt_tokens"] == len(tokens) + 1
    stranger = bearer(server.new_key()["secret"])
    assert (
        server.http.post("/close_session", json={"session_id": name}, headers=stranger).status_code
        == 400
    )
    assert server.http.post("/close_session", json={"session_id": name}).status_code == 200
    assert not is_known(root)


def test_tokenize_and_detokenize(server, tokenizer):
    texts = ["The dog 東京", ""]
    ids = [tokenizer.encode(text) for text in texts]
    assert server.post("/tokenize", prompt=texts[0]) == {
        "tokens": ids[0],
        "count": len(ids[0]),
        "token_strs": None,
        "max_model_len": 512,
    }
    assert server.post("/v1/tokenize", prompt=texts, add_special_tokens=False)["tokens"] == [
        i[1:] for i in ids
    ]
    assert server.post("/v1/detokenize", tokens=ids) == {"text": texts, "prompt": texts}
    assert server.post("/detokenize", tokens=ids[1], skip_special_tokens=False) == {
        "text": "<|bos|>",
        "prompt": "<|bos|>",
    }
    for bad in [384], [[1], 2], "a", [-1]:
        assert is_refused(server, "/detokenize", "tokens", tokens=bad)
    assert is_refused(server, "/tokenize", "prompt", prompt=[1])


def test_vertex_and_sagemaker(server, reference):
    instances = [{"input_ids": [5, 6]}, {"input_ids": [7]}]
    reply = server.post(
        "/vertex_generate", instances=instances, parameters={"sampling_params": GREEDY}
    )
    assert [p["output_ids"] for p in reply["predictions"]] == [
        reference.greedy(i["input_ids"], 6) for i in instances
    ]
    assert server.post("/vertex_generate", instances=[]) == []
    assert is_refused(
        server,
        "/vertex_generate",
        "top_p",
        instances=instances,
        parameters={"sampling_params": {"top_p": 7}},
    )
    assert server.post("/invocations", messages="hi", max_tokens=1)["object"] == "chat.completion"
    assert (
        server.post("/invocations", prompt="hi", max_tokens=1, stream=True)[0]["object"]
        == "text_completion"
    )
    assert is_refused(server, "/invocations", "messages", inputs="hi")
    assert "it cannot embed" in server.http.post("/invocations", json={"input": "hi"}).text


def test_a_generation_model_says_how_to_embed(server):
    assert is_refused(server, "/encode", "--is-embedding", text="a")
