"""Files and batches, through the `openai` client."""

import asyncio
import io
import json
import resource
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import openai
import psutil
import pytest

from admin.batches.claims import Claims
from admin.batches.models import NewBatch
from admin.batches.results import Result, stopped
from admin.batches.runner import BatchRunner
from admin.batches.service import Batches
from admin.files.models import NewFile
from admin.files.service import Files
from admin.models.deployments import Deployments
from appliance.access.batch_rows import RowReply
from appliance.access.journal import Usage
from appliance.access.keys import ANONYMOUS
from appliance.web.errors import ApiError
from tests.support.ledger import charged
from tests.support.server import Server, bearer, command, environment, wait_for

TEXT = "/v1/completions"
ENDED = ("completed", "failed", "cancelled")


def row(name, url=TEXT, **body):
    body = body or {
        "prompt": f"Größe {name}",
        "max_tokens": 3,
        "temperature": 0,
        "ignore_eos": True,
    }
    fields = {"custom_id": str(name), "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


def submit(client, lines, endpoint=TEXT):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = client.files.create(file=("rows.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def finish(client, batch, seconds=120):
    """Waits for a batch to end. Returns the batch, its results and its errors."""

    def read_lines(file_id):
        text = client.files.content(file_id).text if file_id else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    wait_for(lambda: client.batches.retrieve(batch.id).status in ENDED, seconds)
    ended = client.batches.retrieve(batch.id)
    return ended, read_lines(ended.output_file_id), read_lines(ended.error_file_id)


def new_client(server, **limits):
    key = server.new_key(**limits)
    return key, server.openai.with_options(api_key=key["secret"])


def test_a_result_is_one_line_for_splitlines(server):
    _, client = new_client(server)
    text = "a\x85b\u2028c\u2029d"
    batch, _, _ = finish(client, submit(client, [row(text, prompt=text, echo=True, max_tokens=1)]))
    (line,) = client.files.content(batch.output_file_id).text.splitlines()
    result = json.loads(line)
    assert result["custom_id"] == text
    assert result["response"]["body"]["choices"][0]["text"].startswith(text)


def test_files(server):
    _, client = new_client(server)
    _, stranger = new_client(server)
    data = bytes(range(256)) * 9000
    names = ["plain.bin", 'Größe "1"\r\n../x.bin', "c"]
    files = [client.files.create(file=(name, data), purpose="user_data") for name in names]
    expiring = {"anchor": "created_at", "seconds": 3600}
    last = client.files.create(file=("e", b""), purpose="batch", expires_after=expiring)
    assert (files[0].bytes, files[0].expires_at, last.expires_at - last.created_at) == (
        len(data),
        None,
        3600,
    )
    assert client.files.content(files[1].id).content == data
    assert [*client.files.list(limit=2, order="asc")] == [*files, last]
    assert [*client.files.list(purpose="batch")] == [client.files.retrieve(last.id)]
    assert [*stranger.files.list()] == []
    for file in client.files.list(limit=1, purpose="user_data"):
        assert client.files.delete(file.id).deleted
        assert not (server.data / "files" / file.id).exists()
    for who, name in (stranger, last.id), (client, files[0].id), (client, "..%2f"):
        for call in who.files.retrieve, who.files.content, who.files.delete:
            with pytest.raises(openai.NotFoundError):
                call(name)
    with pytest.raises(openai.NotFoundError):
        stranger.batches.create(input_file_id=last.id, endpoint=TEXT, completion_window="24h")
    for form in (
        {"data": {"purpose": "batch"}},
        {"files": {"file": b"x"}, "data": {"purpose": "other"}},
    ):
        assert server.http.post("/v1/files", **form).status_code == 400


def test_good_rows_run_beside_bad_ones_and_count_against_the_budget_alone(server):
    key, client = new_client(server, requests_per_minute=1, max_concurrent=1, token_budget=10**6)
    bad = [
        "{oops",
        "[]",
        row("get", "/v1/embeddings"),
        row("live", prompt="a", stream=True),
        row("hot", prompt="a", top_p=9),
    ]
    batch, results, errors = finish(client, submit(client, [*map(row, range(20)), "", *bad]))
    assert (batch.status, batch.request_counts.to_dict()) == (
        "completed",
        {"total": 25, "completed": 20, "failed": 5},
    )
    assert [result["custom_id"] for result in results] == [*map(str, range(20))]
    direct = client.completions.create(
        model="tiny", prompt="Größe 7", max_tokens=3, temperature=0, extra_body={"ignore_eos": True}
    )
    assert results[7]["response"]["body"]["choices"][0]["text"] == direct.choices[0].text
    assert [(e["line"], e["custom_id"]) for e in errors] == [
        (22, None),
        (23, None),
        (24, "get"),
        (25, "live"),
        (26, "hot"),
    ]
    assert errors[0]["error"]["message"].startswith("line 22: it is not valid JSON")
    assert (errors[4]["response"]["status_code"], errors[4]["response"]["body"]["param"]) == (
        400,
        "top_p",
    )
    usage = server.usage(key)
    assert (usage["completion_tokens"], batch.usage.output_tokens) == (63, 60)
    assert usage["prompt_tokens"] == batch.usage.input_tokens + direct.usage.prompt_tokens
    assert [*client.batches.list()] == [batch]
    with pytest.raises(openai.NotFoundError):
        server.openai.batches.retrieve(batch.id)
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)

    _, low_budget_client = new_client(server, token_budget=100)
    _, results, errors = finish(
        low_budget_client,
        submit(
            low_budget_client,
            [row(i, prompt=[5] * 7, max_tokens=3, ignore_eos=True) for i in range(14)],
        ),
    )
    assert (len(results), {e["response"]["status_code"] for e in errors}) == (10, {429})


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        ("/v1/chat/completions", {"messages": "hi", "max_tokens": 2}, "chat.completion"),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 2}, "response"),
    ],
)
def test_other_endpoints(server, url, body, kind):
    batch, (result,), _ = finish(server.openai, submit(server.openai, [row("a", url, **body)], url))
    assert result["response"]["body"]["object"] == kind
    assert batch.usage.total_tokens == result["response"]["body"]["usage"]["total_tokens"]


def test_a_cancel_keeps_what_is_done_even_if_the_file_is_deleted(server):
    key, client = new_client(server)
    endless = row("endless", prompt="a", max_tokens=100_000, ignore_eos=True)
    batch = submit(client, [row(0), endless, row(1)])
    client.files.delete(batch.input_file_id)
    wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed == 2)
    wait_for(
        lambda: (
            'offline_batch{engine_type="unified",model_name="tiny",pp_rank="0",tp_rank="0"} 1.0'
            in server.http.get("/metrics").text
        )
    )
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch, results, (error,) = finish(client, batch)
    assert (batch.status, len(results), error["error"]["code"]) == (
        "cancelled",
        2,
        "batch_cancelled",
    )
    usage = server.usage(key)
    assert (usage["requests"], usage["aborted_requests"]) == (3, 1)
    assert usage["completion_tokens"] == batch.usage.output_tokens > 6
    failed, _, _ = finish(client, submit(client, [row(0), row(1), row(0)]))
    (error,) = failed.errors.data
    assert (failed.status, error.line, "duplicate of line 1" in error.message) == (
        "failed",
        3,
        True,
    )


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (TEXT, {"prompt": "a", "max_tokens": 100_000}),
        ("/v1/chat/completions", {"messages": "hi", "max_tokens": 100_000}),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 100_000}),
    ],
)
def test_an_aborted_row_is_in_the_error_file_and_is_charged_once(server, url, body):
    key, client = new_client(server)
    batch = submit(client, [row("a", url, **body, ignore_eos=True)], url)
    wait_for(lambda: any(one["completion_tokens"] for one in server.get("/requests")["data"]))
    control = bearer(server.admin_key)
    assert server.http.post("/abort_request", json={"abort_all": True}, headers=control).is_success
    batch, results, (error,) = finish(client, batch)
    assert batch.request_counts.to_dict() == {"total": 1, "completed": 0, "failed": 1}
    assert (results, error["error"]["code"]) == ([], "request_aborted")
    usage = server.usage(key)
    assert (usage["requests"], usage["aborted_requests"]) == (1, 1)
    assert usage["aborted_tokens"] == error["response"]["body"]["usage"]["total_tokens"]


def test_a_batch_that_expires_while_its_last_row_runs_is_expired(database, tmp_path, monkeypatch):
    files = Files(database, tmp_path, 10**6)
    tenant = ANONYMOUS.tenant
    batches = Batches(database, files, "")
    file = files.create(tenant, NewFile(purpose="batch"), "rows", io.BytesIO(row(0).encode()))
    name = batches.create(ANONYMOUS, NewBatch(input_file_id=file["id"], endpoint=TEXT))["id"]
    batch = batches.get(tenant, name)
    batches.validate(batch)
    monkeypatch.setattr(time, "time", lambda: batch.expires_at + 1)
    reply = RowReply(status=499, request_id="id", body=b"", usages=[])
    result = stopped(batches.pending_row(batch, 1), "expired", reply)
    batches.finalize(batches.record(batch, [result]))
    batch = batches.get(tenant, name)
    assert batch.status == "expired"
    assert b"batch_expired" in files.path(batch.error_file_id).read_bytes()


def empty_sqlite_log(admin):
    if logs := [file.path for file in admin.open_files() if file.path.endswith("-wal")]:
        with closing(sqlite3.connect(logs[0].removesuffix("-wal"))) as database:
            wait_for(lambda: not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])


def test_a_full_disk_refuses_an_upload_and_delays_a_batch(server):
    client = server.openai
    admin = server.children()["admin"]
    file = client.files.create(
        file=(
            "rows.jsonl",
            row(0, prompt="a" * 1500, max_tokens=1, echo=True, logprobs=128).encode(),
        ),
        purpose="batch",
    )
    empty_sqlite_log(admin)  # Earlier tests may have taken it past the limit.
    unlimited = admin.rlimit(resource.RLIMIT_FSIZE)
    admin.rlimit(resource.RLIMIT_FSIZE, (3 << 20, unlimited[1]))
    try:
        with pytest.raises(openai.APIStatusError, match="disk is full") as caught:
            client.files.create(file=("big", bytes(4 << 20)), purpose="batch")
        admin.rlimit(resource.RLIMIT_FSIZE, unlimited)
        batch = client.batches.create(input_file_id=file.id, endpoint=TEXT, completion_window="24h")
        admin.rlimit(resource.RLIMIT_FSIZE, (3 << 20, unlimited[1]))
        wait_for(lambda: "A batch waits until it can be stored" in server.log)
    finally:
        admin.rlimit(resource.RLIMIT_FSIZE, unlimited)
    assert (caught.value.status_code, [*(server.data / "files").glob("*.draft")]) == (507, [])
    assert len(finish(client, batch)[1]) == 1


@pytest.mark.parametrize("left_as", ["validating", "in_progress"])
def test_a_batch_whose_appliance_is_gone_is_expired_by_another(
    database, tmp_path, monkeypatch, left_as
):
    tenant = ANONYMOUS.tenant
    now = time.time()
    gone_files = Files(database, tmp_path / "gone", 10**6)
    gone = Batches(database, gone_files, "")
    file = gone_files.create(tenant, NewFile(purpose="batch"), "rows", io.BytesIO(row(0).encode()))
    name = gone.create(ANONYMOUS, NewBatch(input_file_id=file["id"], endpoint=TEXT))["id"]
    if left_as == "in_progress":
        gone.validate(gone.get(tenant, name))
    files = Files(database, tmp_path / "other", 10**6)
    batches = Batches(database, files, "")
    claims = Claims(
        database, files, None, Deployments(print), SimpleNamespace(is_in_fleet=False), "other"
    )
    for hours, status in (23, left_as), (25, "expired"):
        monkeypatch.setattr(time, "time", lambda later=now + 3600 * hours: later)
        asyncio.run(BatchRunner(batches, claims, None, None, None).reconcile())
        assert batches.get(tenant, name).status == status
    if left_as == "in_progress":
        assert b"batch_expired" in files.path(batches.get(tenant, name).error_file_id).read_bytes()


def test_a_runner_that_wakes_after_a_takeover_spoils_nothing(database, tmp_path, monkeypatch):
    tenant = ANONYMOUS.tenant
    files = Files(database, tmp_path, 10**6)
    rows = io.BytesIO("\n".join(map(row, range(3))).encode())
    file = files.create(tenant, NewFile(purpose="batch"), "rows", rows)
    slow, quick = Batches(database, files, ""), Batches(database, files, "")
    name = slow.create(ANONYMOUS, NewBatch(input_file_id=file["id"], endpoint=TEXT))["id"]

    def taken_by(start_id):
        claims = Claims(
            database, files, None, Deployments(print), SimpleNamespace(is_in_fleet=False), start_id
        )
        assert claims.take(slow.unfinished()) == {name}
        return slow.get(tenant, name)

    stale, batch = taken_by("slow"), taken_by("quick")
    quick.validate(batch)
    with pytest.raises(ApiError, match="taken the batch over"):
        slow.validate(stale)
    usage = Usage(
        time=time.time(),
        key_id=ANONYMOUS.id,
        tenant=tenant,
        model="m",
        prompt_tokens=3,
        cached_tokens=0,
        completion_tokens=2,
    )
    for batches, text in (quick, b"first\n"), (slow, b"second\n"):
        results = [
            Result(line=n, outcome="completed", data=text, usages=[usage]) for n in (1, 2, 3)
        ]
        batch = batches.record(batch, results)
    assert charged(database) == (3, 9, 6)

    def overtaken(batch, outcomes, final_status):
        if outcomes == ["completed"]:
            yield b"first\n"
            quick.finalize(batch)

    monkeypatch.setattr(slow, "_result_lines", overtaken)
    slow.finalize(batch)
    ended = slow.get(tenant, name)
    assert (ended.status, ended.counts["completed"]) == ("completed", 3)
    assert files.path(ended.output_file_id).read_bytes() == b"first\n" * 3


@pytest.mark.long
def test_the_command(server, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(f"{row(0)}\r\n{{\r\n{row(1)}", "utf-16")
    options = {"env": environment(APPLIANCE_URL=server.url, APPLIANCE_API_KEY="test-key")}
    done = command("batch", "run", file, **options)
    assert (done.returncode, "Saved 2 results" in done.stdout) == (1, True), done.stderr
    assert len((tmp_path / "rows.results.jsonl").read_text().splitlines()) == 2
    assert json.loads((tmp_path / "rows.errors.jsonl").read_text())["line"] == 2
    assert "choose another with --output" in command("batch", "run", file, **options).stderr


@pytest.mark.long
def test_three_kills_and_a_restore_lose_and_repeat_no_row(tiny, new_url, tmp_path):
    flags = ["--database-url", new_url()]
    count = 1500
    batch = None
    done = 0
    maintenance_args = [tmp_path / "backup.zip", "--data-dir", tmp_path / "data", *flags]

    def progress():
        now = server.openai.batches.retrieve(batch.id).request_counts.completed
        return now if now > done + 20 else None

    for _ in range(3):
        with Server(tiny, tmp_path, *flags, "--max-running-requests", 8) as server:
            rows = [row(i, prompt=str(i), max_tokens=8) for i in range(count)]
            batch = batch or submit(server.openai, rows)
            done = wait_for(progress)
            for process in psutil.Process(server.process.pid), *server.children().values():
                process.kill()
    assert done < count / 2
    assert command("db", "backup", *maintenance_args).returncode == 0
    with Server(tiny, tmp_path, *flags) as server:
        for is_restored in False, True:
            if is_restored:
                server.openai.files.delete(batch.input_file_id)
                assert command("db", "restore", *maintenance_args).returncode == 0
            ended, results, errors = finish(server.openai, batch)
            assert ([int(result["custom_id"]) for result in results], errors) == (
                [*range(count)],
                [],
            )
            assert ended.request_counts.completed == count
            (usage,) = server.get("/usage", group_by="none")["data"]
            assert (usage["requests"], usage["completion_tokens"]) == (
                count,
                ended.usage.output_tokens,
            )
        assert server.openai.files.content(batch.input_file_id).text == "\n".join(rows)
