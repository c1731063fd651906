"""A field is honoured, refused by name, or named in a header: none is ignored in silence."""

import json
from typing import get_type_hints

import numpy as np
import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as TextParams
from transformers import AutoModel

from appliance.frontend.api.anthropic.request import MessagesRequest
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.completions import CompletionRequest
from appliance.frontend.api.responses.request import ResponsesRequest
from appliance.frontend.api.sglang.request import GenerateRequest, SamplingParams
from appliance.frontend.inputs.known_fields import GENERATION_FIELDS, HINTS, POOLING_FIELDS
from tests.admin.test_batches import finish, row, submit
from tests.support.gateways import Scheduler, grpc_status
from tests.support.models import BOS, save_model
from tests.support.server import Server

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TURNS = [{"role": "user", "content": "hi"}]
GOOD = {
    CHAT: {"messages": TURNS},
    TEXT: {"prompt": "hi"},
    GENERATE: {"text": "hi"},
    RESPONSES: {"input": "hi", "store": False},
    MESSAGES: {"messages": TURNS},
}
BODIES = {
    CHAT: ChatRequest,
    TEXT: CompletionRequest,
    GENERATE: GenerateRequest,
    RESPONSES: ResponsesRequest,
    MESSAGES: MessagesRequest,
}
IGNORED = "x-ignored-fields"
on_every_route = pytest.mark.parametrize("path", GOOD)


def send(server, path, **fields):
    return server.http.post(path, json=GOOD[path] | fields)


def text_of(server, path, **fields):
    response = send(server, path, **fields)
    assert (response.status_code, response.headers.get(IGNORED)) == (200, None), response.text
    reply = response.json()
    if path == GENERATE:
        return reply["text"]
    if path in (CHAT, TEXT):
        choice = reply["choices"][0]
        return choice["message"]["content"] if path == CHAT else choice["text"]
    return (reply["output"][0] if path == RESPONSES else reply)["content"][0]["text"]


@on_every_route
def test_every_field_for_a_constraint_holds(server, path):
    schema, grammar = {"const": 7}, 'root ::= "7"'
    variants = [
        *({name: schema} for name in ("json_schema", "guided_json")),
        {"guided_json": json.dumps(schema), "guided_decoding_backend": "xgrammar"},
        *({name: "7"} for name in ("regex", "guided_regex")),
        *({name: grammar} for name in ("ebnf", "guided_grammar", "grammar")),
        {"guided_choice": ["7"]},
        {"structured_outputs": {"json": schema, "regex": None, "disable_any_whitespace": False}},
        *({"structured_outputs": one} for one in ({"regex": "7"}, {"grammar": grammar})),
        {"structured_outputs": {"choice": ["7"]}},
    ]
    for fields in variants:
        assert text_of(server, path, **fields).strip() == "7", fields
    an_object = text_of(server, path, structured_outputs={"json_object": True}, max_tokens=12)
    assert an_object.lstrip().startswith("{")


def test_a_choice_is_literal_and_each_can_be_made(server):
    choices = ["a.*", '"(\n']
    reply = server.post(TEXT, prompt="hi", guided_choice=choices, n=16, temperature=1e3, seed=0)
    assert {choice["text"] for choice in reply["choices"]} == set(choices)


@on_every_route
def test_synonyms_have_the_effect_of_our_names(server, tokenizer, path):
    letters = {"logit_bias": {tokenizer.convert_tokens_to_ids("a"): 100}}
    limits = "max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"
    for name in *limits, "n_predict":
        assert text_of(server, path, **letters, **{name: 3}) == "aaa", name
    assert text_of(server, path, **letters, max_tokens=5, n_predict=2) == "aa"
    assert text_of(server, path, **letters, max_tokens=2, n_predict=-1) == "aa"
    for name in "stop", "stop_sequences":
        kept = {name: "aa", "include_stop_str_in_output": True, "no_stop_trim": False}
        assert text_of(server, path, **letters, **kept) == "aa"
    greedy = {"temperature": 0, "max_tokens": 30, "regex": "[a-z]{99}"}
    penalized = text_of(server, path, **greedy, repetition_penalty=2)
    assert text_of(server, path, **greedy, repeat_penalty=2) == penalized
    assert text_of(server, path, **greedy) != penalized


def test_the_top_level_of_generate_joins_its_sampling_params(server):
    params = {"regex": "a{9}"}
    assert len(server.post(GENERATE, text="hi", sampling_params=params, n=2)) == 2
    assert (
        text_of(server, GENERATE, sampling_params={"guided_regex": "a{9}", "n_predict": 2}) == "aa"
    )
    for given in {"regex": "b"}, [params, params]:
        assert send(server, GENERATE, sampling_params=given, regex="c").json()["param"] == "regex"


def test_the_prompt_obeys_its_switches(server, tokenizer):
    def prompt(path, **fields):
        reply = send(server, path, return_token_ids=True, max_tokens=1, **fields).json()
        return reply["choices"][0]["prompt_token_ids"]

    bare = tokenizer.apply_chat_template(TURNS, add_generation_prompt=False, return_dict=False)
    assert prompt(CHAT, add_generation_prompt=False) == bare != prompt(CHAT)
    for path in "/tokenize", f"{MESSAGES}/count_tokens":
        reply = server.post(path, messages=TURNS, add_generation_prompt=False)
        assert reply.get("count", reply.get("input_tokens")) == len(bare)
    assert [BOS, *prompt(TEXT, add_special_tokens=False)] == prompt(TEXT)
    assert [BOS, *server.post("/tokenize", content="hi", add_special=False)["tokens"]] == prompt(
        TEXT
    )


def test_vllms_switches_for_reasoning(scripted):
    def message(**fields):
        body = {"messages": "hi", "temperature": 0, "chat_template_kwargs": {"cue": "@endless"}}
        return scripted.post(CHAT, **body, **fields, max_tokens=9)["choices"][0]["message"]

    hidden = {"reasoning_content": None, "reasoning": None}
    assert message(include_reasoning=False) == message() | hidden != message()
    assert message()["reasoning"] == message()["reasoning_content"]
    assert message(thinking_token_budget=0) == message(thinking_budget=0) != message()
    assert message(thinking_token_budget=-1) == message()


REFUSED = {
    "bad_words": [""],
    "allowed_token_ids": [-1],
    "prompt_logprobs": -1,
    "truncate_prompt_tokens": -2,
    "use_beam_search": True,
    "custom_params": {"return_top_p_token_ids": True},
    "structured_outputs": {"regex": "a", "whitespace_pattern": " "},
    "mirostat": 2,
    "typical_p": 0.5,
    "n_probs": 1,
    "return_entropy": True,
    "n_predict": -2,
    "repeat_penalty": 3,
    "guided_regex": "[z-a",
    "grammar": "root ::= (",
}


@on_every_route
def test_what_would_change_the_answer_is_refused_by_name(server, path):
    own = {
        CHAT: {"suffix": "x", "add_special_tokens": True, "system": "x", "max_new_tokens": -5},
        TEXT: {"tools": [{}], "add_generation_prompt": False, "return_logprob": True},
        GENERATE: {"logprobs": 1, "add_generation_prompt": False, "best_of": 2},
        RESPONSES: {"n": 2, "response_format": {"type": "json_object"}, "max_tokens": -5},
        MESSAGES: {"n": 2, "logprobs": True, "return_token_ids": True},
    }
    for name, value in (REFUSED | own[path]).items():
        response = send(server, path, stream=True, **{name: value})
        assert (response.status_code, name in response.text) == (400, True), response.text
    twice = send(server, path, repetition_penalty=1.5, repeat_penalty=2)
    assert (twice.status_code, "repeat_penalty" in twice.text) == (400, True)


def test_the_other_places_of_a_field_refuse_it_too(server):
    video = {"type": "video_url", "video_url": {"url": "", "fps": 1}}
    for path, body, name in [
        (GENERATE, {"text": "a", "sampling_params": {"use_beam_search": True}}, "use_beam_search"),
        ("/invocations", {"prompt": "a", "use_beam_search": True}, "use_beam_search"),
        ("/vertex_generate", {"instances": [{"text": "a", "regex": "a"}]}, "regex"),
        ("/vertex_generate", {"instances": [{"text": "a"}], "top_k": 1}, "top_k"),
        (CHAT, {"messages": [{"role": "user", "content": [video]}]}, "fps"),
        (
            "/v1/embeddings",
            {"input": "a", "truncation_side": "left"},
            "truncation_side",
        ),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/encode", {"text": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("/v1/classify", {"input": "a", "use_activation": False}, "use_activation"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["c"]}, "rank_fields"),
        ("/v1/score", {"items": "a", "label_token_ids": [1], "truncate": True}, "truncate"),
    ]:
        response = server.http.post(path, json=body)
        assert (response.status_code, name in response.json()["param"]) == (400, True), path
    with Scheduler(server) as scheduler:
        params = {"custom_params": {"return_top_p_token_ids": True}}
        assert (
            "return_top_p_token_ids"
            in grpc_status(lambda: scheduler.generate([5], params=params))[1]
        )


@on_every_route
def test_null_and_default_values_change_nothing(server, path):
    greedy = {"temperature": 0, "max_tokens": 4, "regex": "[a-z]{9}"}
    own = BODIES[path].accepted_names()
    unsupported = [name for name in BODIES[path].unsupported if name not in own]
    defaults = {name: (*BODIES[path].unsupported[name], None)[0] for name in unsupported}
    expected = text_of(server, path, **greedy)
    assert text_of(server, path, **greedy, **dict.fromkeys([*unsupported, "unknown"])) == expected
    assert text_of(server, path, **greedy, **defaults, user="me") == expected
    usual = {
        "bad_words": [],
        "use_beam_search": False,
        "typical_p": 1.0,
        "guided_choice": [],
        "n": 1,
    }
    assert text_of(server, path, **greedy, **usual, add_generation_prompt=True) == expected


def test_no_field_of_one_route_or_of_a_client_library_is_unknown_to_another_route():
    # Another route's input is merely reported, as are the fields that change no answer.
    reported = {"messages", "prompt", "input", "text", "stream_interval", "verbosity"}
    reported |= {"chat_fields", "diagnostics", "inference_geo", "speed"}
    reported |= {"user_profile_id", "workspace_id"}
    names = {name for body in [*BODIES.values(), SamplingParams] for name in body.model_fields}
    names.update(*map(get_type_hints, [ChatParams, TextParams, MessageCreateParamsBase]))
    for body in BODIES.values():
        assert {name for name in names - reported - body.hints if not body.knows(name)} == set(), (
            body
        )
    assert not HINTS & {*GENERATION_FIELDS, *POOLING_FIELDS}


@on_every_route
@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_field_is_named_in_a_header(server, path, stream):
    fields = {"temprature": 0, "a\r\nSet-Cookie: é,": 1, "custom_params": {"mine": 1}}
    response = send(server, path, **fields, max_tokens=1, stream=stream)
    names = "temprature, a%0D%0ASet-Cookie%3A%20%C3%A9%2C, custom_params.mine"
    assert (response.status_code, response.headers[IGNORED]) == (200, names)


def test_the_header_is_bounded_and_reaches_every_kind_of_route(server):
    junk = {f"{index}{'東' * 900}": 1 for index in range(200)}
    header = send(server, TEXT, **junk, max_tokens=1).headers[IGNORED]
    assert (header.count(","), header[-5:], len(header) < 1200) == (16, ", ...", True)
    for path, body, names in [
        (CHAT, {"messages": [TURNS[0] | {"x": 1}] * 2, "max_tokens": 1}, "messages.x"),
        (GENERATE, {"text": "a", "model": "unknown", "max_new_tokens": 1}, "model"),
        (RESPONSES, {"input": "a", "text": {"verbosity": "low"}, "n_predict": 1}, "text.verbosity"),
        ("/invocations", {"prompt": "a", "x": 1, "max_tokens": 1}, "x"),
        ("/detokenize", {"tokens": [1], "x": 1}, "x"),
        ("/abort_request", {"rid": "a", "x": 1}, "x"),
    ]:
        response = server.http.post(path, json=body)
        assert (response.status_code, response.headers[IGNORED]) == (200, names)


@pytest.mark.long
def test_embeddings_honour_vllms_fields(tmp_path):
    with Server(save_model(tmp_path / "model", "bert", auto=AutoModel), tmp_path) as server:

        def embed(**fields):
            response = server.http.post("/v1/embeddings", json={"input": "a dog"} | fields)
            return np.array(response.json()["data"][0]["embedding"]), response.headers

        raw, unit = embed(normalize=False)[0], embed(use_activation=True, priority=1)[0]
        assert unit == pytest.approx(raw / np.linalg.norm(raw), abs=1e-6) != raw
        cut, headers = embed(input=["7" * 5_000_000, "a"], truncate_prompt_tokens=-1)
        whole, whole_headers = embed(input="7" * 511, truncate=True, temperature=0)
        assert cut == pytest.approx(whole, abs=1e-5)
        assert headers["x-truncated-prompts"] == "1"
        assert "x-truncated-prompts" not in whole_headers
        assert whole_headers[IGNORED] == "temperature"


def test_the_rows_of_a_batch_honour_and_refuse_as_calls_do(server):
    rows = [
        row("honoured", prompt="hi", guided_choice=["yes"], colour="red"),
        row("refused", prompt="hi", mirostat=2),
    ]
    _, (result,), (error,) = finish(server.openai, submit(server.openai, rows))
    assert result["response"]["body"]["choices"][0]["text"] == "yes"
    assert result["response"]["headers"] == {IGNORED: "colour"}
    assert (error["custom_id"], error["response"]["body"]["param"]) == ("refused", "mirostat")


@pytest.mark.parametrize(
    ("name", "default", "synonym", "value"),
    [
        ("min_tokens", 0, "min_new_tokens", 5),
        ("n", 1, "n_cmpl", 2),
        ("repetition_penalty", 1.0, "repeat_penalty", 1.2),
    ],
)
def test_a_default_that_a_gateway_adds_gives_way_to_a_synonym(name, default, synonym, value):
    for fields in {name: default, synonym: value}, {synonym: value, name: default}:
        assert getattr(CompletionRequest.read({"prompt": "hi"} | fields), name) == value
