"""Stored responses, and those that run in the background."""

import time

import openai
import pytest
import sqlalchemy as sa

from admin.responses.models import ResponseRow
from admin.responses.service import Responses
from appliance.access.response_spool import ResponseSpool
from appliance.web.errors import ApiError
from tests.support.responses import saved
from tests.support.server import bearer

ENDLESS = {"model": "tiny", "input": "hi", "background": True, "extra_body": {"ignore_eos": True}}


def test_a_conversation_is_kept_for_its_tenant(server):
    api = server.openai.responses
    fields = {"model": "tiny", "extra_body": {"regex": "yes"}}
    first = api.create(input="one \x00", instructions="Only here.", **fields)
    assert api.retrieve(first.id) == first
    with api.stream(input="two", previous_response_id=first.id, **fields) as stream:
        second = stream.get_final_response()
    said = [("user", "one \x00"), ("assistant", "yes"), ("user", "two")]
    messages = [{"role": role, "content": text} for role, text in said]
    assert second.usage.input_tokens == server.post("/tokenize", messages=messages)["count"]
    assert api.delete(first.id) is None
    items = api.input_items.list(second.id, order="asc", limit=2)
    assert [(item.role, item.content[0].text) for item in items] == said
    unstored = api.create(input="hi", store=False, **fields)
    stranger = server.openai.with_options(api_key=server.new_key()["secret"]).responses
    for client, name in (api, first.id), (api, unstored.id), (api, "a.b"), (stranger, second.id):
        for call in client.retrieve, client.delete, client.cancel, client.input_items.list:
            with pytest.raises(openai.NotFoundError):
                call(name)
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            client.create(input="hi", previous_response_id=name, **fields)
    assert server.admin.get(f"/stored/responses/{second.id}").status_code == 404
    with pytest.raises(openai.BadRequestError, match="background"):
        api.cancel(second.id)


def test_a_background_response_outlives_its_stream_which_can_be_resumed(server):
    api = server.openai.responses
    with api.create(**ENDLESS, max_output_tokens=150, stream=True) as stream:
        seen = [next(stream) for _ in range(6)]
    name = seen[0].response.id
    assert [event.type for event in seen[:2]] == ["response.created", "response.queued"]
    seen += api.retrieve(name, stream=True, starting_after=5)
    assert [event.sequence_number for event in seen] == [*range(len(seen))]
    done = api.retrieve(name)
    assert (done.status, done.usage.output_tokens) == ("incomplete", 150)
    assert done.output_text == "".join(getattr(event, "delta", "") for event in seen)


def test_cancel_and_delete_stop_the_work(server):
    api = server.openai.responses
    running = api.create(**ENDLESS)
    assert running.status == "queued"
    with api.retrieve(running.id, stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
    with pytest.raises(openai.BadRequestError, match="not finished"):
        api.create(model="tiny", input="next", previous_response_id=running.id)
    cancelled = api.cancel(running.id)
    assert (cancelled.status, bool(cancelled.output_text)) == ("cancelled", True)
    assert api.cancel(running.id) == api.retrieve(running.id) == cancelled
    api.delete(api.create(**ENDLESS).id)
    server.wait_until_idle()
    no_budget = bearer(server.new_key(token_budget=1)["secret"])
    body = {"input": "hi", "background": True}
    assert server.http.post("/v1/responses", json=body, headers=no_budget).status_code == 429


def test_a_response_whose_frontend_is_gone_fails_and_an_old_one_expires(
    database, monkeypatch, tmp_path
):
    responses = Responses(database, ResponseSpool(tmp_path), ttl_seconds=100)
    now = time.time()
    responses.save(saved("r", [], status="in_progress", tenant="t"))
    assert responses.get("t", "r").status == "in_progress"
    monkeypatch.setattr(time, "time", lambda: now + 50)
    with database.write() as session:  # Silence is judged by the database's clock.
        session.exec(sa.update(ResponseRow).values(updated_at=now - 50))
    responses.prune()
    assert responses.get("t", "r").status == "failed"
    monkeypatch.setattr(time, "time", lambda: now + 150)
    with pytest.raises(ApiError, match="no response"):
        responses.get("t", "r")
    responses.prune()
    monkeypatch.undo()
    with pytest.raises(ApiError, match="no response"):
        responses.get("t", "r")
