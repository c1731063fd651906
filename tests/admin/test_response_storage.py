"""Each item of a tenant's responses is stored once, for as long as any of them needs it."""

import random
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import sqlalchemy as sa
from alembic import command as alembic
from msgspec.json import decode

from admin.db import backup, maintenance, migrate
from admin.db.database import Database
from admin.responses.models import ResponseRow
from admin.responses.service import Responses
from appliance.access.journal import Audit
from appliance.access.response_spool import ResponseSpool
from appliance.config.paths import DataFolder
from appliance.web.errors import ApiError
from tests.support.responses import item, parsed, saved, total_size

LARGE = "x" * 100_000


@pytest.fixture
def spool(tmp_path):
    return ResponseSpool(tmp_path / "responses")


@pytest.fixture
def responses(database, spool):
    return Responses(database, spool, ttl_seconds=1000)


def conversations(seed, count, tenants="ab"):
    """Responses that continue, branch from and repeat one another, in every status."""
    rng = random.Random(seed)
    made = []
    texts = "", "same", 'a "quote" \\ \x00 \n 東京 😀', LARGE
    tools = [{"parameters": {"z": 2**70, "a": 1e-9}}]
    for number in range(count):
        earlier = rng.choice([None, *made[-4:]])
        items = (
            decode(earlier.state.items) + decode(earlier.state.response)["output"]
            if earlier
            else []
        )
        items += [
            item(rng.choice(["", "\x00", "i"]), rng.choice(texts)) for _ in range(rng.randrange(3))
        ]
        output = [item(f"out{number}", rng.choice(texts)) for _ in range(rng.randrange(3))]
        status = rng.choice(["completed", "completed", "cancelled", "failed", "in_progress"])
        fields = {"instructions": rng.choice(texts), "tools": rng.choice([[], tools])}
        made.append(saved(f"r{number}", items, output, status, rng.choice(tenants), **fields))
    return made


def assert_intact(responses, expected):
    for one in expected:
        assert parsed(responses.get(one.tenant, one.id, with_items=True)) == parsed(one.state)
        assert parsed(responses.get(one.tenant, one.id))[1] == decode(one.state.response)


def test_a_conversation_grows_by_what_each_turn_adds(database, responses):
    items = [item("first", LARGE)]
    sizes = []
    for turn in range(10, 30):
        items.append(item(f"in{turn}", f"question {turn}"))
        output = [item(f"out{turn}", f"answer {turn}")]
        responses.save(saved(f"r{turn}", items, output, instructions=LARGE + "!"))
        items += output
        sizes.append(responses.stored_bytes("a"))
    (growth,) = {after - before for before, after in pairwise(sizes)}
    assert growth < 2000 and sizes[0] < 2.1 * len(LARGE)
    responses.save(saved("elsewhere", [item("a", "hi"), item("renamed", LARGE)]))
    assert total_size(database) < sizes[-1] + 2000


def test_a_tenants_count_says_nothing_of_anothers_items(responses):
    for tenant in "ab":
        responses.save(saved(f"of {tenant}", [item("i", LARGE)], tenant=tenant))
    assert responses.stored_bytes("a") == responses.stored_bytes("b") > len(LARGE)
    for call in responses.get, responses.cancel, responses.delete:
        with pytest.raises(ApiError, match="no response"):
            call("b", "of a")


@pytest.mark.parametrize("seed", range(2))
def test_removing_any_response_harms_no_other_and_frees_the_rest(database, responses, seed):
    kept = conversations(seed, 14)
    for one in kept:
        responses.save(one)
    random.Random(seed).shuffle(kept)
    while kept:
        assert_intact(responses, kept)
        gone = kept.pop()
        if len(kept) % 2:
            responses.delete(gone.tenant, gone.id)
        else:
            with database.write() as session:
                session.exec(sa.update(ResponseRow).filter_by(id=gone.id).values(expires_at=0))
            responses.prune()
        with pytest.raises(ApiError, match="no response"):
            responses.get(gone.tenant, gone.id)
        left = total_size(database)
    assert left == 0


def test_a_list_of_any_length_is_stored_and_freed(database, responses):
    long = saved("long", [item(f"i{number}", str(number)) for number in range(3000)])
    responses.save(long)
    assert_intact(responses, [long])
    responses.delete("a", "long")
    assert total_size(database) == 0


def test_saves_and_deletions_at_once_keep_what_is_shared(database, responses):
    def work(worker):
        for turn in range(8):
            one = saved(f"r{worker}-{turn}", [item("a", "shared"), item("b", str(turn))])
            responses.save(one)
            assert_intact(responses, [one])
            responses.delete("a", one.id)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert total_size(database) == 0


def test_a_late_or_repeated_save_undoes_nothing(database, responses):
    items = [item("in", "hi")]
    progress = saved("r", [], [item("out", "ye")], "in_progress", is_first=False)
    last = saved("r", items, [item("out", "yes")], is_first=False)
    for one in saved("r", items, status="queued"), progress, last, progress, last:
        responses.save(one)
    assert_intact(responses, [last])
    responses.delete("a", "r")
    for one in progress, last, saved("r", items), saved("never begun", items, is_first=False):
        assert responses.save(one) == "cancelled"
    assert total_size(database) == 0


def test_the_spool_is_stored_though_a_file_is_damaged(responses, spool, tmp_path):
    kept, deleted = saved("kept", [item("i", "one")]), saved("deleted", [item("i", "two")])
    for one in kept, deleted:
        spool.write(one)
    (tmp_path / "responses/bad.json").write_text("{")
    responses.delete("a", "deleted")
    spool.write(deleted)  # As if a second admin had read it before the deletion.
    responses.store_spooled()
    assert_intact(responses, [kept])
    with pytest.raises(ApiError, match="no response"):
        responses.get("a", "deleted")
    assert [file.name for file in (tmp_path / "responses").iterdir()] == ["bad.damaged"]


def test_a_backup_holds_what_waits_in_the_spool(tmp_path):
    data = DataFolder(tmp_path / "data")
    one = saved("r", [item("i", "one")])
    maintenance.main("upgrade", "--data-dir", str(data.root))
    ResponseSpool(data.responses).write(one)
    maintenance.main("backup", str(tmp_path / "saved.zip"), "--data-dir", str(data.root))
    with zipfile.ZipFile(tmp_path / "saved.zip") as archive:
        copy = Database(f"sqlite:///{archive.extract('database.sqlite', tmp_path)}")
    assert_intact(Responses(copy, ResponseSpool(tmp_path), ttl_seconds=1000), [one])


def test_a_response_marked_as_running_has_not_failed(database, responses, spool, monkeypatch):
    responses.save(saved("r", [], status="in_progress"))
    with database.write() as session:
        session.exec(sa.update(ResponseRow).values(updated_at=time.time() - 70))
    spool.mark_running("r")
    assert responses.get("a", "r").status == "in_progress"
    later = time.time() + 31
    monkeypatch.setattr(time, "time", lambda: later)
    assert responses.get("a", "r").status == "failed"


def write_as_first_release(database, made):
    with database.write() as session:
        connection = session.connection()
        alembic.upgrade(migrate.alembic_config(connection), "0005")
        insert = (
            "INSERT INTO responses VALUES (:id, :tenant, :status, :response, :items, :at, :end)"
        )
        for one in made:
            row = {"id": one.id, "tenant": one.tenant, "status": one.state.status}
            row |= {"response": bytes(one.state.response).decode(), "at": time.time() + 600}
            row |= {"items": bytes(one.state.items).decode(), "end": time.time() + 1000}
            connection.execute(sa.text(insert), row)


@pytest.mark.parametrize("way", ["migration", "backup"])
def test_the_first_releases_responses_open_intact(way, database, responses, new_url, tmp_path):
    made = conversations(5, 20)
    target = Database(new_url())
    if way == "migration":
        write_as_first_release(target, made)
        migrate.upgrade(target)
    else:
        old = Database(f"sqlite:///{tmp_path}/old.db")
        write_as_first_release(old, made)
        old.engine.dispose()
        with zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
            archive.write(old.file, "database.sqlite")
        migrate.upgrade(target)
        data = DataFolder(tmp_path)
        entry = Audit(actor="host", action="db.restore", port="host")
        backup.restore(target, data, tmp_path / "old.zip", tmp_path / "undo.zip", entry)
        backup.back_up(target, data, tmp_path / "new.zip")  # This release's backup holds them too.
        backup.restore(target, data, tmp_path / "new.zip", tmp_path / "undo.zip", entry)
    opened = Responses(target, ResponseSpool(tmp_path), ttl_seconds=1000)
    assert_intact(opened, made)

    for one in made:  # They are shared as if this release had stored them.
        responses.save(one)
    assert total_size(target) == total_size(database)
    before = opened.stored_bytes("a")
    longest = max((one for one in made if one.tenant == "a"), key=lambda one: len(one.state.items))
    opened.save(saved("again", decode(longest.state.items)))
    assert opened.stored_bytes("a") < before + 2000
    for one in [*made, saved("again", [])]:
        opened.delete(one.tenant, one.id)
    assert total_size(target) == 0
    target.engine.dispose()
