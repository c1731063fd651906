"""/v1/completions, against `transformers`."""

import json

import pytest

from tests.support.models import END

TEXTS = ["The quick brown fox", "東京 🙂 asks"]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 10}


def complete(server, **body):
    return server.post("/v1/completions", **GREEDY | body)


def join_chunks(chunks):
    """The choices that a stream's chunks add up to."""
    choices = {}
    for piece in (piece for chunk in chunks for piece in chunk["choices"]):
        choice = choices.setdefault(piece["index"], piece)
        if choice is piece:
            continue
        assert choice["finish_reason"] is None
        for key, values in (piece["logprobs"] or {}).items():
            choice["logprobs"][key] += values
        choice |= piece | {"text": choice["text"] + piece["text"], "logprobs": choice["logprobs"]}
    return [choices[index] for index in sorted(choices)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("form", ["text", "ids", "texts", "id lists"])
def test_every_prompt_form(server, tokenizer, reference, form, echo, stream):
    ids = [tokenizer.encode(text) for text in TEXTS]
    prompt = {"text": TEXTS[0], "ids": ids[0], "texts": TEXTS, "id lists": ids}[form]
    count = 2 if form in ("texts", "id lists") else 1
    options = {"stream_options": {"include_usage": True}} if stream else {}
    reply = complete(server, prompt=prompt, n=2, echo=echo, logprobs=2, stream=stream, **options)
    choices, usage = (
        (join_chunks(reply), reply[-1]["usage"]) if stream else (reply["choices"], reply["usage"])
    )

    assert [choice["index"] for choice in choices] == list(range(2 * count))
    assert usage["prompt_tokens"] == sum(map(len, ids[:count]))
    assert usage["completion_tokens"] == 20 * count
    assert usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"]
    for choice in choices:
        given, text = ids[choice["index"] // 2], TEXTS[choice["index"] // 2]
        output = reference.greedy(given, 10)
        expected = [None, *reference.logprobs(given + output).tolist()][0 if echo else len(given) :]
        echoed = text if echo else ""
        assert choice["text"] == echoed + tokenizer.decode(output, skip_special_tokens=True)
        assert choice["finish_reason"] == "length"
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
        assert {len(values) for values in choice["logprobs"].values()} == {len(expected)}
        last = choice["logprobs"]["top_logprobs"][-1]
        assert (len(last), max(last.values())) == (2, choice["logprobs"]["token_logprobs"][-1])


def test_echo_with_no_output_gives_the_same_prompt_logprobs_warm_and_cold(server):
    prompt = "The lazy dog wakes up and the assistant answers"
    cold, warm = (
        complete(server, prompt=prompt, echo=True, max_tokens=0, logprobs=0) for _ in "12"
    )
    logprobs = cold["choices"][0]["logprobs"]
    assert (cold["choices"][0]["text"], cold["usage"]["completion_tokens"]) == (prompt, 0)
    assert logprobs["token_logprobs"] == warm["choices"][0]["logprobs"]["token_logprobs"]
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1:]:
        assert prompt.startswith(token, offset)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_across_three_tokens(server, tokenizer, keep, stream):
    (dog,) = tokenizer.encode(" dog", add_special_tokens=False)
    body = {"logit_bias": {dog: 100}, "stop": ["zzz", "og dog d"], "max_tokens": 400}
    reply = complete(server, prompt="A", no_stop_trim=keep, stream=stream, **body)
    (choice,) = join_chunks(reply) if stream else reply["choices"]
    assert choice["text"] == (" dog dog d" if keep else " d")
    assert (choice["finish_reason"], choice["matched_stop"]) == ("stop", "og dog d")
    assert stream or reply["usage"]["completion_tokens"] == 3


def test_stop_ids_end_tokens_and_ignore_eos(server, tokenizer):
    (dog,) = tokenizer.encode(" dog", add_special_tokens=False)

    def ending(token, **body):
        reply = complete(
            server, prompt="A", logit_bias={token: 100}, **{"ignore_eos": False} | body
        )
        (choice,) = reply["choices"]
        return choice["text"], choice["matched_stop"], reply["usage"]["completion_tokens"]

    assert ending(END) == ("", END, 1)
    assert ending(END, min_tokens=3)[1:] == (END, 4)
    assert ending(END, no_stop_trim=True, skip_special_tokens=False) == ("<|end|>", END, 1)
    assert ending(dog, stop_token_ids=[dog]) == ("", dog, 1)
    assert ending(dog, stop_token_ids=[dog], no_stop_trim=True) == (" dog", dog, 1)
    assert ending(dog, stop_token_ids=[dog], ignore_eos=True) == (" dog" * 10, None, 10)


def test_a_seed_repeats_and_each_choice_has_its_own_stream(server):
    def texts(seed):
        reply = complete(server, prompt="A", n=3, best_of=3, temperature=1, seed=seed)
        return [choice["text"] for choice in reply["choices"]]

    assert texts(-5) == texts(-5)
    assert len({*texts(-5), *texts(0), *texts(None), *texts(None)}) == 12


def test_extreme_settings_give_plain_json(server):
    greedy = complete(server, prompt="A")["choices"][0]["text"]
    assert complete(server, prompt="A", temperature=1e-30)["choices"][0]["text"] == greedy
    body = {"prompt": "A", "logprobs": 128, "min_tokens": 2, "logit_bias": {5: 1e300, 6: -1e300}}
    for extreme in {"temperature": 1e-6, "repetition_penalty": 1e-300}, {"temperature": 1e300}:
        response = server.http.post("/v1/completions", json=body | extreme | {"top_k": 10**30})
        (choice,) = json.loads(response.text, parse_constant=pytest.fail)["choices"]
        assert all(None not in top.values() for top in choice["logprobs"]["top_logprobs"])


def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(server):
    def cached(**body):
        usage = complete(server, prompt=list(range(50, 90)), n=2, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(extra_key="a")] == [0, 39, 0, 0]


def test_the_default_length_is_16_and_an_exact_fit_is_legal(server):
    def length(prompt, **body):
        return complete(server, prompt=[5] * prompt, **body)["usage"]["completion_tokens"]

    assert length(5, max_tokens=None) == 16
    assert length(510, max_tokens=None) == length(510, max_tokens=2) == 2


def test_a_stream_with_very_many_logprobs_adds_up_to_the_full_reply(server):
    body = {
        "prompt": list(range(3, 300)),
        "echo": True,
        "logprobs": 20,
        "n": 2,
        "max_completion_tokens": 90,
    }
    body["logit_bias"] = {370: 100}  # A padding row, which must take no probability either.
    full = complete(server, **body)["choices"]
    streamed = join_chunks(complete(server, stream=True, **body))
    for ours, theirs in zip(streamed, full, strict=True):
        assert (ours["text"], ours["logprobs"]["tokens"]) == (
            theirs["text"],
            theirs["logprobs"]["tokens"],
        )
        assert len(ours["logprobs"]["tokens"]) == 387
        assert ours["logprobs"]["token_logprobs"][-1] > -10


def test_an_event_is_one_line_for_httpx(server):
    text = "a\x85b\u2028c\u2029d"
    body = GREEDY | {"prompt": text, "echo": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        lines = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
    assert lines.pop() == "[DONE]"
    (choice,) = join_chunks(map(json.loads, lines))
    assert choice["text"].startswith(text)
