"""The request fields and routes that vLLM's clients use."""

import pytest

from appliance import __version__
from tests.support.adapters import save_adapter
from tests.support.models import BOS, END

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GREEDY = {"temperature": 0, "return_token_ids": True, "ignore_eos": True}
PROMPT = [5, 9, 33, 70, 21, 8]


def choice(server, path=TEXT, **body):
    return server.post(path, **GREEDY | body)["choices"][0]


def test_only_allowed_tokens_are_sampled(server, reference):
    allowed = [40, 41, 90]

    def among_allowed(logits, tokens):
        logits[allowed] += 1e3
        return logits

    fields = {"prompt": PROMPT, "allowed_token_ids": allowed, "max_tokens": 12}
    assert choice(server, **fields)["token_ids"] == reference.greedy(PROMPT, 12, among_allowed)
    hot = choice(server, **fields | {"temperature": 1e9, "max_tokens": 60, "logit_bias": {7: 1e9}})
    assert set(hot["token_ids"]) == set(allowed)


def test_a_bad_word_is_never_completed_but_its_tokens_stay_free(server, tokenizer):
    x, y, z = tokenizer.convert_tokens_to_ids(["#", "%", "@"])
    fields = {"prompt": PROMPT, "max_tokens": 6, "logit_bias": {x: 90, y: 60, z: 30}}
    assert choice(server, **fields)["text"] == "######"
    assert choice(server, **fields, bad_words=["#"])["text"] == "%%%%%%"
    assert choice(server, **fields, bad_words=["###"])["text"] == "##%##%"
    assert choice(server, **fields, bad_words=["##", "#%", "@#"])["text"] == "#@%#@%"
    assert choice(server, **fields, bad_words=["#"], regex="#{2}|%{9}")["text"] == "%%%%%%"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "regex": "a"}, "allowed_token_ids"),
        ({"allowed_token_ids": [END], "min_tokens": 2}, "min_tokens"),
        ({"bad_words": [""]}, "bad_words"),
        ({"bad_words": ["#" * 40]}, "bad_words"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"logprob_token_ids": [5]}, "logprob_token_ids"),
        ({"truncate_prompt_tokens": 0}, "prompt"),
    ],
)
def test_what_cannot_hold_is_refused(server, fields, param):
    response = server.http.post(TEXT, json={"prompt": PROMPT} | fields)
    assert (response.status_code, response.json()["param"]) == (400, param)


def test_prompt_logprobs_have_the_token_and_the_likeliest_with_their_ranks(server, reference):
    reply = choice(server, prompt=PROMPT, prompt_logprobs=2, max_tokens=1)
    first, *entries = reply["prompt_logprobs"]
    assert (first, reply["logprobs"]) == (None, None)
    table = reference.logits(PROMPT).log_softmax(1)[:-1, : reference.sampled]
    for entry, token, row in zip(entries, PROMPT[1:], table, strict=True):
        ranking = row.argsort(descending=True).tolist()
        assert {int(i): (e["rank"], e["logprob"]) for i, e in entry.items()} == {
            i: (ranking.index(i) + 1, pytest.approx(row[i].item(), abs=1e-4))
            for i in (token, *ranking[:2])
        }
    both = {"prompt_logprobs": 3, "logprobs": True, "top_logprobs": 1, "max_tokens": 1}
    chat = server.post(CHAT, messages="hi", **both)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 1


def test_logprobs_name_tokens_by_id_and_report_those_asked_for(server, reference):
    fields = {"return_tokens_as_token_ids": True, "logprob_token_ids": [7], "max_tokens": 1}
    reply = choice(server, prompt=PROMPT, logprobs=0, **fields)
    row = reference.logits(PROMPT)[-1].log_softmax(0)
    (token,) = reply["token_ids"]
    assert reply["logprobs"]["tokens"] == [f"token_id:{token}"]
    assert reply["logprobs"]["top_logprobs"] == [
        {f"token_id:{i}": pytest.approx(row[i].item(), abs=1e-4) for i in (7, token)}
    ]
    (entry,) = choice(server, CHAT, messages="hi", logprobs=True, **fields)["logprobs"]["content"]
    assert [each["token"] for each in entry["top_logprobs"]] == [entry["token"], "token_id:7"]


def test_a_prompt_is_truncated_to_its_end(server, tokenizer):
    def kept(path=TEXT, **fields):
        return choice(server, path, max_tokens=2, **fields)["prompt_token_ids"]

    assert kept(prompt=PROMPT, truncate_prompt_tokens=2) == PROMPT[-2:]
    assert kept(prompt=PROMPT, truncate_prompt_tokens=2, truncation_side="right") == PROMPT[:2]
    assert kept(prompt=PROMPT, truncate_prompt_tokens=99) == PROMPT
    text = "a # b % " * 20_000
    assert kept(prompt=text, truncate_prompt_tokens=4) == [BOS, *tokenizer.encode(text)[-3:]]
    counted = server.post("/tokenize", prompt=text, truncate_prompt_tokens=4)["tokens"]
    assert counted == kept(prompt=text, truncate_prompt_tokens=4)
    whole = kept(CHAT, messages="hi")
    assert kept(CHAT, messages="hi", truncate_prompt_tokens=5) == whole[-5:]
    limit = server.post("/tokenize", prompt="")["max_model_len"]
    assert len(kept(CHAT, messages=text, truncate_prompt_tokens=-1)) == limit - 2


def test_a_chat_echoes_the_message_that_it_continues(server):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "So"}]
    body = GREEDY | {"messages": messages, "continue_final_message": True, "max_tokens": 3}
    plain = server.post(CHAT, **body)["choices"][0]["message"]["content"]
    assert choice(server, CHAT, **body, echo=True)["message"]["content"] == f"So{plain}"
    deltas = [e["choices"][0]["delta"] for e in server.post(CHAT, **body, echo=True, stream=True)]
    assert "".join(delta.get("content", "") for delta in deltas) == f"So{plain}"
    assert {delta["reasoning_content"] for delta in deltas} == {None}


def test_a_truncated_echo_shows_only_the_special_tokens_that_the_caller_typed(server):
    reply = choice(server, prompt="##<|end|>%", truncate_prompt_tokens=3, echo=True, max_tokens=0)
    assert reply["text"] == "<|end|>%"


def test_a_chats_prompt_ids_are_at_the_top_too_and_null_unless_asked_for(server):
    body = {"messages": "hi", "max_tokens": 1}
    reply = server.post(CHAT, **body, return_token_ids=True)
    first, *later = server.post(CHAT, **body, return_token_ids=True, stream=True)
    ids = reply["choices"][0]["prompt_token_ids"]
    assert ids and reply["prompt_token_ids"] == first["prompt_token_ids"] == ids
    assert not any("prompt_token_ids" in chunk for chunk in later)
    plain = server.post(CHAT, **body)
    assert (plain["prompt_token_ids"], plain["prompt_logprobs"]) == (None, None)


def test_the_tokenizers_routes_and_the_version(server, tokenizer):
    reply = server.post("/tokenize", prompt="The fox", return_token_strs=True)
    assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(reply["tokens"])
    assert server.post("/detokenize", tokens=reply["tokens"])["prompt"] == "The fox"
    assert server.http.get("/version").json() == {"version": __version__}
    # Gateways would otherwise conclude from that route that this is vLLM.
    assert server.http.get("/v1/models").json()["data"][0]["owned_by"] == "sglang"


def test_adapters_are_loaded_replaced_and_unloaded(server, tiny):
    key = {"X-API-Key": server.new_key(scopes=["adapters"])["secret"], "Authorization": ""}

    def call(action, **body):
        body["lora_name"] = "moved"
        return server.http.post(f"/v1/{action}_lora_adapter", json=body, headers=key)

    first, second = (str(server.data / name) for name in ("first", "second"))
    for seed, folder in enumerate([first, second]):
        save_adapter(tiny, folder, seed, target_modules=["q_proj"])
    assert call("load", lora_path=first).text.startswith("Success: LoRA adapter 'moved' added")
    assert call("load", lora_path=second).status_code == 400
    assert call("load", lora_path=second, load_inplace=True).status_code == 200
    assert server.get("/adapters/moved")["version"] == 2
    assert [call("unload").status_code for _ in range(2)] == [200, 404]
