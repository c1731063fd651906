"""Constrained decoding through a real server, and the limits on compiling grammars."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.models import END
from tests.support.schemas import assert_valid, replies_validate
from tests.support.server import wait_for

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
SCHEMA = {
    "type": "object",
    "properties": {"strict": {"type": "boolean"}, "size": {"enum": ["S", "M"]}},
    "required": ["strict", "size"],
}
TAGGED = {"structures": [{"begin": "e=", "schema": SCHEMA, "end": ";"}], "triggers": ["e"]}


def generate(server, path, **fields):
    """The text and the finish reason of each choice."""
    if path == GENERATE:
        params = {"max_new_tokens": 300, "n": 2} | fields
        replies = server.post(path, text="A", sampling_params=params)
        return [(r["text"], r["meta_info"]["finish_reason"]["type"]) for r in replies]
    prompt = {"messages": "A"} if path == CHAT else {"prompt": "A"}
    choices = server.post(path, **prompt | {"max_tokens": 300, "n": 2} | fields)["choices"]
    return [
        (c["message"]["content"] if path == CHAT else c["text"], c["finish_reason"])
        for c in choices
    ]


@pytest.mark.parametrize("path", [CHAT, TEXT, GENERATE])
def test_each_constraint_on_each_route(server, tokenizer, path):
    for fields in (
        {"json_schema": json.dumps(SCHEMA), "regex": ""},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": SCHEMA, "strict": True},
            }
        },
    ):
        for text, reason in generate(server, path, **fields):
            assert (reason, len(assert_valid(text, SCHEMA))) == ("stop", 2)
    for fields in {"regex": r"(ab){2,3}東"}, {"ebnf": 'root ::= "ab" "ab" "ab"? "東"'}:
        assert {*generate(server, path, **fields)} <= {("abab東", "stop"), ("ababab東", "stop")}
    closers = {tokenizer.convert_tokens_to_ids(mark): 8 for mark in '"}'}
    for text, reason in generate(
        server, path, response_format={"type": "json_object"}, logit_bias=closers, seed=1
    ):
        assert (reason, type(json.loads(text))) == ("stop", dict)
    bias = {tokenizer.convert_tokens_to_ids("e"): 4, END: 3}
    for fields in (
        {"structural_tag": json.dumps(TAGGED)},
        {"response_format": {"type": "structural_tag"} | TAGGED},
    ):
        texts = [
            text
            for text, reason in generate(server, path, **fields, logit_bias=bias, seed=2, n=8)
            if reason == "stop"
        ]
        found = [
            assert_valid(part, SCHEMA)
            for text in texts
            for part in re.findall("e=(.*?);", text, re.S)
        ]
        assert found and not any("e" in re.sub("e=.*?;", "", text, flags=re.S) for text in texts)
    assert generate(server, path, response_format={"type": "text"}, seed=3) == generate(
        server, path, seed=3
    )


def test_every_reply_that_stops_validates(server):
    assert replies_validate(server, count=200, max_tokens=450) >= 190


def test_no_bias_or_stop_rule_breaks_a_constraint(server, tokenizer):
    spaces = {tokenizer.encode(space, add_special_tokens=False)[0]: 100 for space in " \n"}
    quote, letter = tokenizer.convert_tokens_to_ids(['"', "a"])
    for fields in (
        {"logit_bias": spaces},
        {"logit_bias": {END: 1e9, quote: 1e9}, "stop_token_ids": [quote + 1, 380]},
        {"min_tokens": 250},
        {"ignore_eos": True, "top_k": 1, "repetition_penalty": 2},
    ):
        for text, reason in generate(server, TEXT, json_schema=SCHEMA, **fields):
            assert (reason, len(assert_valid(text, SCHEMA))) == ("stop", 2)
    eager = {"regex": "b{1,9}", "logit_bias": {END: 100}}
    assert generate(server, TEXT, **eager)[0] == ("b", "stop")
    assert generate(server, TEXT, **eager, min_tokens=4)[0] == ("bbbb", "stop")
    assert generate(server, TEXT, **eager, ignore_eos=True)[0] == ("b" * 9, "stop")
    second_end = {"regex": "bbb", "stop_token_ids": [letter], "logit_bias": {letter: 100, END: 90}}
    assert generate(server, TEXT, **second_end)[0] == ("bbb", "stop")
    assert generate(server, TEXT, regex="abc", stop="b")[0] == ("a", "length")
    for regex in "7a7", "7a":  # No longer token holds the letter.
        assert generate(server, TEXT, regex=regex, stop_token_ids=[letter])[0] == ("7", "length")
    inside = {"structural_tag": TAGGED, "logit_bias": {tokenizer.convert_tokens_to_ids("e"): 50}}
    assert generate(server, TEXT, **inside, stop=":")[0][1] == "length"
    assert generate(server, TEXT, **inside, stop=";", no_stop_trim=True)[0][1] == "stop"


def test_logprobs_are_of_the_masked_distribution(server):
    reply = server.post(TEXT, prompt="A", regex="z", logprobs=2, max_tokens=5)["choices"][0]
    assert reply["logprobs"]["token_logprobs"] == [0, 0]
    assert min(reply["logprobs"]["top_logprobs"][0].values()) < -1e30


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_enforced_is_refused_under_strict_and_named_otherwise(server, stream):
    schema = {"type": "array", "items": {"type": "null"}, "uniqueItems": True}

    def send(strict):
        form = {
            "type": "json_schema",
            "json_schema": {"name": "s", "schema": schema, "strict": strict},
        }
        body = {"messages": "A", "max_tokens": 2, "stream": stream, "response_format": form}
        return server.http.post(CHAT, json=body)

    refused = send(strict=True)
    assert refused.status_code == 400
    assert "uniqueItems cannot be enforced" in refused.text
    assert send(strict=False).headers["x-unenforced-keywords"] == "uniqueItems"


def compile_processes(server):
    children = server.children()["engine"].children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


def wait_for_fork_server_alone(server):
    """The process that forks each compilation, once all of those have ended."""

    def alone():
        processes = compile_processes(server)
        return processes[0] if len(processes) == 1 else None

    return wait_for(alone)


def test_a_slow_compile_is_stopped_and_delays_nobody(server):
    slow = {"prompt": "A", "ebnf": "root ::= " + '[a-z]? ("a" root)? ' * 20_000, "stream": True}
    generate(server, TEXT, regex="warm")
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(server.http.post, TEXT, json=slow)
        wait_for(lambda: len(compile_processes(server)) == 2)
        assert generate(server, TEXT, regex="other")[0] == ("other", "stop")
        assert not refused.done()
    assert refused.result().status_code == 400
    assert "within 3 s of CPU" in refused.result().text
    worker = wait_for_fork_server_alone(server)
    worker.kill()
    wait_for(lambda: not compile_processes(server))
    assert generate(server, TEXT, regex="again")[0] == ("again", "stop")


def test_no_slow_library_is_loaded_and_a_grammar_with_no_first_token_is_refused(server):
    refusal = server.http.post(TEXT, json={"prompt": "A", "ebnf": 'root ::= root "a"'})
    assert (refusal.status_code, "no output can satisfy it" in refusal.text) == (400, True)
    worker = wait_for_fork_server_alone(server)
    engine, own = (str([m.path for m in p.memory_maps()]) for p in (worker.parent(), worker))
    assert ("libtorch" in engine, "libtorch" in own) == (True, False)
    assert generate(server, TEXT, regex="loaded")[0] == ("loaded", "stop")
    assert "ml_dtypes" not in own + str(worker.parent().memory_maps())


def test_deep_alternatives_are_compiled_or_refused(server):
    schema = {"type": "null"}
    for _ in range(25):
        schema = {"oneOf": [{"type": "array", "items": schema, "maxItems": 1}, {"type": "boolean"}]}
    for text, reason in generate(server, TEXT, json_schema=schema, seed=0):
        assert reason == "stop"
        assert_valid(text, schema)


@pytest.mark.long
def test_the_cache_keeps_to_its_bytes_and_an_evicted_grammar_returns(server):
    for word in [*map(str, range(60)), "0"]:
        assert generate(server, TEXT, regex=f"{word}x{{20}}")[0] == (word + "x" * 20, "stop")
    size = re.search(
        r"^appliance_grammar_cache_bytes\S* (\S+)", server.http.get("/metrics").text, re.M
    )
    assert 50_000 < float(size[1]) <= 100_000
