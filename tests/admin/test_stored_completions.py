"""A chat completion with `store: true` is kept for its tenant, and no other is."""

import json
import time
from itertools import permutations

import openai
import pytest

from admin.db import backup, migrate
from admin.db.database import Database
from admin.responses.service import Responses
from appliance.access.journal import Audit
from appliance.access.response_spool import ResponseSpool
from appliance.config.paths import DataFolder
from appliance.protocol.responses import COMPLETION, CompletionQuery
from appliance.web.errors import ApiError
from tests.admin.test_batches import finish, row, submit
from tests.support.responses import item, parsed, saved, saved_completion, total_size
from tests.support.server import bearer

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
YES = {"role": "assistant", "content": "yes"}
ODD = 'a "quote" \\ \x00 \n \u2028 % _ 東京 😀'
TOOLS = [{"type": "function", "function": {"name": "now", "description": "The time."}}]


def new_client(server):
    return server.openai.with_options(api_key=server.new_key()["secret"])


@pytest.fixture
def client(server):
    return new_client(server)


@pytest.fixture
def responses(database, tmp_path):
    return Responses(database, ResponseSpool(tmp_path / "responses"), ttl_seconds=1000)


def create(client, extra_body=None, **fields):
    usual = {"model": "tiny", "messages": HI, "store": True}
    extra_body = {"regex": "yes"} | (extra_body or {})
    return client.chat.completions.create(**usual | fields, extra_body=extra_body)


def listed(client, **query):
    return [one.id for one in client.chat.completions.list(**query)]


def get(server, client, path, **query):
    return server.http.get(CHAT + path, params=query, headers=bearer(client.api_key))


def exported(server, client, **query):
    reply = get(server, client, "/export", **query).raise_for_status()
    return [json.loads(line) for line in reply.text.splitlines()]


def names(responses, limit=100, **query):
    pages = responses.completion_pages("a", CompletionQuery(**query), limit)
    return [name for page in pages for name in page.completions]


def test_a_completion_is_read_relabelled_and_deleted(client):
    api = client.chat.completions
    made = create(client, metadata={"k": ODD}, n=2, logprobs=True, seed=7, user="ada")
    assert (made.metadata, made.store) == ({"k": ODD}, True)
    kept = api.retrieve(made.id)
    described = {"seed": 7, "input_user": "ada", "request_id": made._request_id}
    assert kept.to_dict() == made.to_dict() | described
    assert [*api.list()] == [kept]
    for metadata in {"other": "x", "": ""}, None:
        updated = api.update(made.id, metadata=metadata)
        assert updated.to_dict() == kept.to_dict() | {"metadata": metadata or {}}
        assert api.retrieve(made.id) == updated
    deleted = api.delete(made.id).to_dict()
    assert deleted == {"id": made.id, "object": "chat.completion.deleted", "deleted": True}
    assert listed(client) == []


def test_only_its_tenant_finds_it_and_only_through_its_own_routes(server, client):
    stranger = new_client(server)
    kept, deleted = create(client).id, create(client).id
    client.chat.completions.delete(deleted)
    unstored = [create(client, store=store, metadata={"k": "v"}).id for store in (False, None)]
    response = client.responses.create(model="tiny", input="hi", max_output_tokens=1).id
    missing = [(client, name) for name in (deleted, *unstored, response, "a.b")]
    for who, name in (stranger, kept), *missing:
        api = who.chat.completions
        for call in api.retrieve, api.delete, api.messages.list:
            with pytest.raises(openai.NotFoundError, match="no chat completion"):
                call(name)
        with pytest.raises(openai.NotFoundError):
            api.update(name, metadata={})
    api = client.responses
    for call in api.retrieve, api.delete, api.cancel, api.input_items.list:
        with pytest.raises(openai.NotFoundError):
            call(kept)
    with pytest.raises(openai.NotFoundError):
        api.create(model="tiny", input="hi", previous_response_id=kept)
    for who, name in (stranger, kept), (client, response):
        with pytest.raises(openai.BadRequestError, match="after"):
            listed(who, after=name)
    assert (listed(stranger), exported(server, stranger)) == ([], [])
    assert listed(client) == [line["id"] for line in exported(server, client)] == [kept]
    assert api.retrieve(response).id == response
    assert server.admin.post("/stored/responses/completions/export", json={}).status_code == 404


def test_a_stream_is_stored_by_its_last_finish_reason_with_the_ids_of_its_calls(server, client):
    calls = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    call_ids = {}
    num_finished = 0
    with create(client, {"regex": None}, stream=True, n=2, max_tokens=60, **calls) as stream:
        while num_finished < 2:
            chunk = next(stream)
            (choice,) = chunk.choices
            num_finished += bool(choice.finish_reason)
            for call in choice.delta.tool_calls or []:
                call_ids.setdefault(choice.index, call.id)
        kept = client.chat.completions.retrieve(chunk.id)
    assert chunk.store and kept.created == chunk.created and kept.usage.completion_tokens
    assert {one.index: one.message.tool_calls[0].id for one in kept.choices} == call_ids
    (line,) = exported(server, client)
    function = kept.choices[0].message.tool_calls[0].function.to_dict()
    call = {"id": call_ids[0], "type": "function", "function": function}
    assert line["messages"] == [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert line["tools"] == TOOLS


def test_a_stream_that_is_dropped_is_not_stored(server, client):
    with create(client, {"regex": None, "ignore_eos": True}, stream=True) as stream:
        next(stream)
    server.wait_until_idle()
    assert listed(client) == []


def test_a_callers_ids_do_not_name_what_is_stored(client):
    same = {"extra_body": {"rid": "mine"}, "extra_headers": {"x-request-id": "the-same-id"}}
    made = [create(client, **same).id for _ in range(2)]
    assert listed(client) == made and len(set(made)) == 2


def test_lists_and_exports_are_filtered_and_paged(server, client):
    tags = [{"team": "a", "run": "1"}, {"team": "A"}, {"team": "a", ODD: ODD}]
    made = [create(client, metadata=metadata).id for metadata in tags]
    made.append(create(client, model="default").id)
    assert listed(client, limit=3) == made == listed(client, limit=1, order="desc")[::-1]
    page = client.chat.completions.list(limit=2, after=made[0])
    assert (page.first_id, page.last_id, page.has_more) == (made[1], made[2], True)
    assert listed(client, metadata={"team": "a"}, limit=1) == [made[0], made[2]]
    assert listed(client, metadata={"team": "a", ODD: ODD}) == [made[2]]
    assert listed(client, model="default") == [made[3]]
    lines = exported(server, client, model="tiny", order="desc", **{"metadata[team]": "a"})
    assert [(line["id"], line["metadata"]) for line in lines] == [
        (made[2], tags[2]),
        (made[0], tags[0]),
    ]
    assert [line["id"] for line in exported(server, client, after=made[1])] == made[2:]
    for one in client.chat.completions.list(limit=1):
        client.chat.completions.delete(one.id)
    assert listed(client) == []


def test_messages_are_kept_as_they_were_sent(server, client):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    call = {"id": "c", "type": "function", "function": {"name": "now", "arguments": "{ }"}}
    messages = [
        {"role": "system", "content": ODD},
        {"role": "user", "content": parts, "name": "ada", "id": "mine"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "noon"},
    ]
    name = create(client, messages=messages).id
    api = client.chat.completions.messages
    kept = [*api.list(name, limit=3)]
    assert [one.id for one in kept] == [f"{name}-{index}" for index in range(4)]
    assert [one.content for one in kept] == [ODD, "one\ntwo", None, "noon"]
    assert [one.to_dict()["content_parts"] for one in kept] == [None, parts, None, None]
    assert [*api.list(name, limit=1, order="desc")] == kept[::-1]
    create(client, messages="hi")
    begun = [*HI, {"role": "assistant", "content": "Oh "}]
    for echo in False, True:
        create(client, {"continue_final_message": True, "echo": echo}, messages=begun)
    continued = [*HI, {"role": "assistant", "content": "Oh yes"}]
    expected = [[*messages, YES], [*HI, YES], continued, continued]
    assert [line["messages"] for line in exported(server, client)] == expected


def test_a_batchs_rows_are_stored_if_they_ask(client):
    body = {"messages": HI, "regex": "yes", "metadata": {"from": "batch"}}
    rows = [row(store, CHAT, **body, store=store) for store in (True, False)]
    _, (stored, _), _ = finish(client, submit(client, rows, CHAT))
    assert listed(client, metadata={"from": "batch"}) == [stored["response"]["body"]["id"]]


def test_bad_input_is_refused_by_name(server, client):
    name = create(client, metadata={"k": "v"}).id
    for metadata in {"k": {"nested": 1}}, {"k": "v" * 513}, dict.fromkeys("abcdefghijklmnopq", ""):
        with pytest.raises(openai.BadRequestError, match="metadata"):
            create(client, metadata=metadata)
        with pytest.raises(openai.BadRequestError, match="metadata"):
            client.chat.completions.update(name, metadata=metadata)
        assert create(client, metadata=metadata, store=False).choices
    with pytest.raises(openai.BadRequestError, match="input_ids"):
        create(client, {"input_ids": [5]})
    empty = server.http.post(f"{CHAT}/{name}", json={}, headers=bearer(client.api_key))
    assert (empty.status_code, empty.json()["param"]) == (400, "metadata")
    wrong = {"limit": 101, "order": "up", "model": "\x00", "after": "\x00", "metadata": "k"}
    for field, value in [*wrong.items(), (f"metadata[{'k' * 65}]", "v")]:
        for path in "", "/export":
            reply = get(server, client, path, **{field: value})
            assert (reply.status_code, reply.json()["param"]) == (400, field.split("[")[0])
    assert get(server, client, "", modle="x").headers["x-ignored-fields"] == "modle"
    assert [one.metadata for one in client.chat.completions.list()] == [{"k": "v"}]


def test_a_filter_matches_whole_pairs_only(responses):
    texts = "", "a", "A", "%", ",", ":", '","', '"]\n["a', "\x00"
    pairs = [*permutations(texts, 2)][::3]
    for number, (key, value) in enumerate(pairs):
        responses.save(saved_completion(f"c{number}", 1, **{key: value, "x": f"{key},"}))
    for number, (key, value) in enumerate(pairs):
        assert names(responses, metadata={key: value}) == [f"c{number}"]


def test_pages_have_each_once_in_the_order_of_creation(responses, monkeypatch):
    for name, created_at in ("d", 3), ("c", 2), ("a", 1.5), ("b", 2):
        responses.save(saved_completion(name, created_at))
    assert names(responses, 1) == [*"abcd"] == names(responses, 1, order="desc")[::-1]
    monkeypatch.setattr("admin.responses.listing._PAGE_BYTES", 1)
    pages = responses.completion_pages("a", CompletionQuery(), limit=100)
    assert [*next(pages).completions] == ["a"]
    responses.delete("a", "b", COMPLETION)
    responses.save(saved_completion("later", 4))
    assert [([*page.completions], page.has_more) for page in pages] == [
        (["c"], True),
        (["d"], False),
    ]


def test_what_waits_in_the_spool_is_listed_and_can_be_changed(responses, tmp_path):
    spool = ResponseSpool(tmp_path / "responses")
    waiting = [saved_completion(name, number) for number, name in enumerate("abc", 1)]
    for one in waiting:
        spool.write(one)
    responses.set_metadata("a", "a", {"k": "v"})
    responses.delete("a", "b", COMPLETION)
    assert names(responses) == ["a", "c"]
    for one in waiting:  # A save that comes late undoes nothing.
        responses.save(one)
    assert (names(responses), names(responses, metadata={"k": "v"})) == (["a", "c"], ["a"])


def test_messages_are_stored_once_counted_and_expire(database, responses, monkeypatch):
    for name in "abc":
        responses.save(saved_completion(name, 1, "x" * 100_000, k="v"))
    before = total_size(database)
    assert 100_000 < before < 110_000
    responses.set_metadata("a", "a", {"k": "vé"})
    assert total_size(database) == before + 2
    later = time.time() + 1001
    monkeypatch.setattr(time, "time", lambda: later)
    assert names(responses) == []
    with pytest.raises(ApiError, match="no chat completion"):
        responses.get("a", "a", kind=COMPLETION)
    responses.prune()
    assert total_size(database) == 0


def test_a_backup_holds_them(database, responses, new_url, tmp_path):
    one = saved_completion("c", 1, ODD, k=ODD)
    responses.save(one)
    responses.save(saved("r", [item("i", "one")]))
    data = DataFolder(tmp_path)
    backup.back_up(database, data, tmp_path / "saved.zip")
    target = Database(new_url())
    migrate.upgrade(target)
    entry = Audit(actor="host", action="db.restore", port="host")
    backup.restore(target, data, tmp_path / "saved.zip", tmp_path / "undo.zip", entry)
    restored = Responses(target, ResponseSpool(tmp_path / "responses"), ttl_seconds=1000)
    assert names(restored, metadata={"k": ODD}, model="m") == names(restored) == ["c"]
    assert parsed(restored.get("a", "c", with_items=True, kind=COMPLETION)) == parsed(one.state)
    target.engine.dispose()
