"""A response that was charged is kept through any outage, and a tenant's storage has a limit."""

import sqlite3
from contextlib import closing, contextmanager, nullcontext

import openai
import pytest

from tests.support.server import Server, bearer, wait_for

pytestmark = pytest.mark.long
LIMIT = 1_000_000
SHORT = {"model": "default", "max_output_tokens": 8, "extra_body": {"regex": "yes"}}
ENDLESS = {"model": "default", "input": "hi", "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    flags = "--max-tenant-response-bytes", LIMIT
    with Server(endless, tmp_path_factory.mktemp("stored"), *flags) as server:
        yield server
        assert "Traceback" not in server.log


def client(server, key):
    return server.openai.with_options(api_key=key["secret"]).responses


def bulky_input(letter, size):
    """An input whose bulk is stored, but costs no tokens."""
    cut_short = {"type": "function_call", "call_id": "c", "name": "f", "status": "incomplete"}
    return [cut_short | {"arguments": letter * size}, {"role": "user", "content": "hi"}]


def spooled(server):
    return {file.stem for file in server.data.glob("responses/*.json")}


def query(server, statement):
    with closing(sqlite3.connect(server.data / "appliance.db", timeout=30)) as database:
        return database.execute(statement).fetchone()[0]


@contextmanager
def locked(server, *statements):
    with closing(sqlite3.connect(server.data / "appliance.db", timeout=30)) as database:
        for statement in statements:
            database.execute(statement)
        database.commit()
        database.execute("BEGIN EXCLUSIVE")
        yield


def pause(server):
    control(server, "/pause_generation", mode="in_place")


def resume(server):
    control(server, "/continue_generation")


def control(server, path, **body):
    server.http.post(path, json=body, headers=bearer(server.admin_key)).raise_for_status()


def wait_until_finished(api, name):
    wait_for(lambda: api.retrieve(name).usage)
    return api.retrieve(name)


def test_a_tenant_is_refused_before_it_is_charged_and_may_delete_to_go_on(server):
    key = server.new_key(token_budget=2000)
    api = client(server, key)
    conversation = [api.create(input=bulky_input("a", 400_000), **SHORT)]
    for _ in range(3):
        conversation.append(
            api.create(input="more", previous_response_id=conversation[-1].id, **SHORT)
        )
    conversation.append(api.create(input=bulky_input("b", 400_000), **SHORT))
    for background in False, True:
        with pytest.raises(openai.APIStatusError, match="max-tenant-response-bytes") as caught:
            api.create(input=bulky_input("c", 400_000), background=background, **SHORT)
        assert (caught.value.status_code, caught.value.code) == (413, "storage_quota_exceeded")
    assert server.usage(key)["requests"] == 5
    assert api.create(input=bulky_input("c", 400_000), store=False, **SHORT).output_text == "yes"
    assert client(server, server.new_key()).create(input=bulky_input("c", 400_000), **SHORT).store
    api.delete(conversation.pop().id)
    assert api.create(input=bulky_input("c", 400_000), **SHORT).store


def test_running_requests_reserve_their_storage(server):
    api = client(server, server.new_key())
    with api.create(**ENDLESS | {"input": bulky_input("a", 600_000)}, stream=True) as stream:
        next(stream)
        with pytest.raises(openai.APIStatusError, match="stored responses hold"):
            api.create(input=bulky_input("b", 600_000), **SHORT)
    server.wait_until_idle()
    assert api.create(input=bulky_input("b", 600_000), **SHORT).store


def test_a_history_that_is_sent_again_is_stored_once(server):
    api = client(server, server.new_key())
    history = []
    counts = []
    for turn in range(5):
        history.append({"role": "user", "content": f"question {turn}"})
        response = api.create(input=history, **SHORT)
        history.append({"role": "assistant", "content": response.output_text})
        counts.append(query(server, "SELECT count(*) FROM response_links"))
    assert counts == list(range(counts[0], counts[0] + 15, 3))
    assert len({item.id for item in api.input_items.list(response.id)}) == 9


def test_responses_outlast_a_locked_database_and_their_frontend(server):
    key = server.new_key()
    other_tenant = client(server, server.new_key())
    api = client(server, key)
    pause(server)
    name = api.create(**ENDLESS, max_output_tokens=20, background=True).id
    with locked(server, "UPDATE stored_responses SET updated_at = updated_at - 70"):
        assert api.retrieve(name).status == "in_progress"
        resume(server)
        done = wait_until_finished(api, name)
        assert (done.status, done.usage.output_tokens) == ("incomplete", 20)
        follow_up = api.create(input="more", previous_response_id=name, **SHORT)
        assert follow_up.store and spooled(server) == {name, follow_up.id}
        server.kill("front")
        assert [api.retrieve(name), api.retrieve(follow_up.id)] == [done, follow_up]
        with pytest.raises(openai.NotFoundError):
            other_tenant.retrieve(name)
    wait_for(lambda: not spooled(server))
    assert [api.retrieve(name), api.retrieve(follow_up.id)] == [done, follow_up]
    texts = [item.content[0].text for item in api.input_items.list(follow_up.id, order="asc")]
    assert texts == ["hi", done.output_text, "more"]
    assert server.usage(key)["completion_tokens"] == 20 + follow_up.usage.output_tokens
    wait_for(lambda: server.http.get("/ready").status_code == 200)


def test_responses_outlast_admin_and_count_towards_the_limit_meanwhile(server):
    key = server.new_key()
    other_tenant = client(server, server.new_key())
    api = client(server, key)
    name = api.create(**ENDLESS, background=True).id
    server.kill("admin")
    assert api.retrieve(name).status == "in_progress"
    with pytest.raises(openai.APIStatusError):
        other_tenant.retrieve(name)
    kept = api.create(input=bulky_input("a", 600_000), **SHORT)
    assert kept.store and api.retrieve(kept.id) == kept
    with pytest.raises(openai.APIStatusError, match="stored responses hold"):
        api.create(input=bulky_input("b", 600_000), **SHORT)
    server.get("/status")  # It waits for the new admin.
    wait_for(lambda: not spooled(server))
    assert api.retrieve(kept.id) == kept
    api.delete(name)
    with pytest.raises(openai.NotFoundError):
        api.retrieve(name)
    api.delete(kept.id)
    body = {"input": bulky_input("b", 600_000), "max_output_tokens": 1}
    headers = bearer(key["secret"])
    wait_for(lambda: server.http.post("/v1/responses", json=body, headers=headers).is_success)


def bulky_chat(letter, size):
    messages = [{"role": "user", "content": "hi", "annotations": letter * size}]
    return {"model": "default", "messages": messages, "max_tokens": 1, "store": True}


def chat_client(server, key):
    return server.openai.with_options(api_key=key["secret"]).chat.completions


def test_chat_completions_share_the_limit_and_are_refused_before_they_are_charged(server):
    key = server.new_key()
    chat = chat_client(server, key)
    client(server, key).create(input=bulky_input("a", 400_000), **SHORT)
    kept = chat.create(**bulky_chat("b", 400_000))
    for stream in False, True:
        with pytest.raises(openai.APIStatusError, match="max-tenant-response-bytes") as caught:
            chat.create(**bulky_chat("c", 400_000), stream=stream)
        assert (caught.value.status_code, caught.value.code) == (413, "storage_quota_exceeded")
    with pytest.raises(openai.APIStatusError, match="stored responses hold"):
        client(server, key).create(input=bulky_input("c", 400_000), **SHORT)
    assert server.usage(key)["requests"] == 2
    assert chat.create(**bulky_chat("c", 400_000) | {"store": False}).choices
    chat.delete(kept.id)
    last = chat.create(**bulky_chat("c", 590_000), metadata={"k": "v"})
    with pytest.raises(openai.APIStatusError, match="stored responses hold"):
        chat.update(last.id, metadata={str(number): "é" * 512 for number in range(16)})
    assert chat.update(last.id, metadata={"k": "w"}).metadata == {"k": "w"}


@pytest.mark.parametrize("failing", ["admin", "database"])
def test_chat_completions_outlast_an_outage(server, failing):
    key = server.new_key()
    chat = chat_client(server, key)
    other_tenant = chat_client(server, server.new_key())
    with locked(server) if failing == "database" else nullcontext(server.kill("admin")):
        whole = chat.create(**bulky_chat("a", 1), metadata={"k": "v"})
        *_, streamed = chat.create(**bulky_chat("b", 1), stream=True)
        assert spooled(server) == {whole.id, streamed.id}
        assert whole.store and streamed.store
        assert chat.retrieve(whole.id).choices == whole.choices
        assert [message.content for message in chat.messages.list(streamed.id)] == ["hi"]
        for stranger in other_tenant, client(server, key):
            with pytest.raises(openai.APIStatusError):
                stranger.retrieve(whole.id)
    server.get("/status")  # It waits for a new admin.
    assert [one.id for one in chat.list()] == [whole.id, streamed.id]
    assert (chat.retrieve(whole.id).metadata, spooled(server)) == ({"k": "v"}, set())
    wait_for(lambda: chat.create(**bulky_chat("c", 1)).id not in spooled(server))
    wait_for(lambda: not spooled(server))


def test_a_background_response_waits_in_memory_while_nothing_can_be_written(server):
    api = client(server, server.new_key())
    folder = server.data / "responses"
    pause(server)
    name = api.create(**ENDLESS, max_output_tokens=20, background=True).id
    folder.mkdir(exist_ok=True)
    aside = folder.rename(folder.with_name("aside"))
    folder.symlink_to("nowhere")
    with locked(server, "UPDATE stored_responses SET updated_at = updated_at - 70"):
        resume(server)
        wait_for(lambda: server.log.count(f"Cannot keep the response {name}") > 1)
        assert api.retrieve(name).status == "in_progress"
        assert api.create(input="hi", **SHORT).store is False
        assert server.openai.chat.completions.create(**bulky_chat("a", 1)).store is False
    done = wait_until_finished(api, name)
    assert (done.status, done.usage.output_tokens) == ("incomplete", 20)
    folder.unlink()
    aside.rename(folder)


def test_responses_outlast_a_stop_while_the_database_is_locked(endless, tmp_path):
    with Server(endless, tmp_path, "--drain-timeout", 3) as server:
        pause(server)
        api = server.openai.responses
        short = api.create(**ENDLESS, max_output_tokens=20, background=True).id
        cut = api.create(**ENDLESS, background=True).id
        with locked(server):
            resume(server)
            server.process.terminate()
            assert server.process.wait(40) == 0
        assert spooled(server) == {short, cut}
    with Server(endless, tmp_path) as server:
        wait_for(lambda: not spooled(server))
        short, cut = map(server.openai.responses.retrieve, (short, cut))
        assert (short.status, short.usage.output_tokens) == ("incomplete", 20)
        assert (cut.status, bool(cut.output_text)) == ("failed", True)
