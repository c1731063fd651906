"""Real appliances on one real Postgres and one shared folder."""

import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import psycopg
import pytest

from tests.admin.test_batches import finish, row, submit
from tests.support.adapters import adapted, save_adapter
from tests.support.models import Reference
from tests.support.postgres import Postgres
from tests.support.server import (
    ADMIN_KEY,
    ROOT,
    Server,
    bearer,
    command,
    endless_body,
    environment,
    send_and_hold,
    wait_for,
)
from tests.support.trainer import Trainer
from tests.support.weights import (
    NORM,
    PROMPT,
    UP,
    assert_serves,
    payload,
    perturbed,
    probe,
    tensors_of,
)

pytestmark = pytest.mark.stack
SYNC_SECONDS = 2  # The bound of docs/fleet.md.
CURRENT = "keys_current", "adapters_current", "weights_current"


class Fleet(ExitStack):
    """Starts appliances that share a database and a folder."""

    def __init__(self, model, url, folder):
        super().__init__()
        self.model = model
        self.url = url
        self.folder = folder
        self.shared = folder / "shared"
        self.flags = ["--database-url", url, "--shared-dir", self.shared]
        self.shared.mkdir()

    def node(self, name, *flags, **options):
        return Server(self.model, self.folder / name, *self.flags, *flags, **options)

    def pair(self, *flags):
        """Two appliances, started at once on an empty database."""
        with ThreadPoolExecutor() as pool:
            starts = [pool.submit(self.node, name, *flags) for name in "ab"]
        for start in (start for start in starts if not start.exception()):
            self.enter_context(start.result())
        return [start.result() for start in starts]

    def checkpoint(self, name):
        """Saves new weights in the shared folder, and returns their reference logprobs."""
        return Reference(perturbed(self.model, self.shared / name, sum(name.encode()))).logprobs


@pytest.fixture(scope="module")
def shared_fleet(endless, postgres, tmp_path_factory):
    with Fleet(endless, postgres.new_database(), tmp_path_factory.mktemp("fleet")) as fleet:
        adapter = save_adapter(endless, fleet.shared / "flag", 5)
        fleet.a, fleet.b = fleet.pair("--lora-paths", f"flag={adapter}")
        yield fleet
        assert "Traceback" not in fleet.a.log + fleet.b.log


@pytest.fixture
def fleet(endless, postgres, tmp_path):
    with Fleet(endless, postgres.new_database(), tmp_path) as fleet:
        yield fleet


def nodes(server):
    return {node["id"]: node for node in server.get("/nodes")["data"]}


def node_row(server):
    """A server's own row of /nodes."""
    return nodes(server)[server.get("/status")["node"]]


def wait_until_synced(server):
    wait_for(lambda: all(node[name] for node in nodes(server).values() for name in CURRENT))


def weight_version(server):
    return server.get("/status")["weight_version"]


def control(server, path, **body):
    reply = server.http.post(path, json=body, headers=bearer(ADMIN_KEY))
    assert reply.status_code == 200, reply.text


def push(server, folder, name, *tensors):
    body = payload(tensors_of(folder, *tensors), weight_version=name)
    control(server, "/update_weights_from_tensor", **body)


def commits(server):
    return server.log.count("Serving the weight version")


def assert_stable(*servers):
    """Checks that no further weights are committed."""
    before = [*map(commits, servers)]
    time.sleep(SYNC_SECONDS)
    assert [*map(commits, servers)] == before


def spent(server, key):
    usage = server.usage(key)
    return usage["prompt_tokens"] + usage["completion_tokens"]


@contextmanager
def frozen(*processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def test_keys_usage_files_batches_and_responses_are_shared(shared_fleet):
    a, b = shared_fleet.a, shared_fleet.b
    key = a.new_key()
    wait_for(lambda: b.generate(key).status_code == 200)
    assert a.generate(key).status_code == 200
    wait_for(lambda: spent(a, key) == spent(b, key) == 16)
    here, there = (node.openai.with_options(api_key=key["secret"]) for node in (a, b))
    batch, results, errors = finish(there, submit(here, [*map(row, range(10))]))
    assert ([result["custom_id"] for result in results], errors) == ([*map(str, range(10))], [])
    assert finish(here, batch)[1] == results
    wait_for(lambda: a.usage(key)["requests"] == 12)  # No row ran on both.
    response = here.responses.create(model="default", input="hi", max_output_tokens=2)
    assert there.responses.retrieve(response.id).output == response.output
    there.files.delete(batch.input_file_id)
    assert not (shared_fleet.shared / "files" / batch.input_file_id).exists()
    b.admin.delete(f"/keys/{key['id']}")
    wait_for(lambda: a.generate(key).status_code == 401)


def test_adapters_are_shared_and_nodes_tells_who_lacks_one(shared_fleet):
    a, b = shared_fleet.a, shared_fleet.b
    assert a.get("/adapters/flag")["version"] == 1
    source = save_adapter(shared_fleet.model, shared_fleet.shared / "source", 1)
    digest = a.create("/adapters", name="x", source="source")["digest"]
    wait_until_synced(a)
    assert probe(b, lora_path="x")[1] == adapted(shared_fleet.model, source).greedy(PROMPT, 6)
    copy = shared_fleet.shared / "adapters" / f"{digest}.safetensors"
    hidden = copy.rename(copy.with_suffix(".hidden"))
    a.new_key()
    assert "x: its copy is not" in wait_for(lambda: node_row(b)["adapters_error"])
    done = command(
        "nodes", "--data-dir", a.data, env=environment(APPLIANCE_ADMIN_API_KEY=ADMIN_KEY)
    )
    assert (done.returncode, "x: its copy is not" in done.stdout) == (1, True), done.stderr
    hidden.rename(copy)
    wait_until_synced(a)


def test_weights_sync_from_either_port_and_a_lost_version_is_reported(shared_fleet):
    a = shared_fleet.a
    b = shared_fleet.b
    reference = shared_fleet.checkpoint("tuned")
    control(a, "/update_weights_from_disk", model_path="tuned", weight_version="tuned")
    wait_for(lambda: weight_version(b) == "tuned")
    assert_serves(b, "tuned", reference)

    push(b, shared_fleet.model, "network", UP)
    assert "no snapshot" in wait_for(lambda: node_row(a)["weights_error"])
    shown = node_row(a)
    assert (shown["desired_weight_version"], shown["weights_current"]) == ("network", False)
    metrics = a.admin.get(f"{a.admin_url}/metrics").text
    assert "\nappliance_weights_behind 1.0" in metrics
    assert_serves(a, "tuned", reference)
    before = commits(a), commits(b)
    push(a, shared_fleet.model, "its own", UP)  # The same weights.
    wait_for(lambda: node_row(b)["desired_weight_version"] == "its own")
    wait_until_synced(a)
    assert (weight_version(b), commits(a), commits(b)) == ("network", before[0] + 1, before[1])

    assert b.admin.post("/weight-versions/default/activate").status_code == 200
    wait_until_synced(b)
    assert_serves(a, "default", Reference(shared_fleet.model).logprobs)


def test_a_budget_counts_what_the_other_has_reserved_and_spent(shared_fleet):
    a, b = shared_fleet.a, shared_fleet.b
    key = a.new_key(token_budget=150_000)
    wait_until_synced(a)

    def left():
        reply = b.generate(key, 1, 199_000)
        assert reply.status_code == 429
        return int(reply.headers["x-ratelimit-remaining-tokens"])

    with send_and_hold(a, endless_body(), key["secret"]):
        wait_for(lambda: left() == 150_000 - 100_005)
        assert b.generate(key, 1, 60_000).status_code == 429
    used = wait_for(lambda: spent(a, key))
    wait_for(lambda: left() == 150_000 - used)


def test_a_spend_limit_counts_what_the_other_has_reserved_and_spent(shared_fleet):
    a, b = shared_fleet.a, shared_fleet.b
    a.admin.patch("/models/default", json={"prices": {"input": 10**6, "output": 10**6}})
    a.create("/tenants", name="shared", spend_limit=150_000)
    on_a, on_b = (a.new_key(tenant="shared") for _ in range(2))
    wait_until_synced(a)

    def refusal(num_tokens):
        """A stop at its first token keeps a request short, should it be admitted."""
        body = {"prompt": [7], "max_tokens": num_tokens, "logit_bias": {2: 100}}
        reply = b.http.post("/v1/completions", json=body, headers=bearer(on_b["secret"]))
        return reply.json().get("message", "")

    with send_and_hold(a, endless_body(), on_a["secret"]):
        wait_for(lambda: "running requests hold" in refusal(60_000))
    used = wait_for(lambda: spent(a, on_a)) + spent(b, on_b)
    wait_for(lambda: f"has {150_000 - used} left" in refusal(199_000))


@pytest.mark.parametrize("holder", ["key", pytest.param("tenant", marks=pytest.mark.long)])
def test_a_budget_is_overrun_by_no_more_than_the_last_seconds_admissions(shared_fleet, holder):
    servers = (shared_fleet.a, shared_fleet.b)
    budget = 3000
    size = 50
    admitted = ([], [])
    if holder == "key":
        keys = [shared_fleet.a.new_key(token_budget=budget)] * 2
    else:
        shared_fleet.a.create("/tenants", name="racing", token_budget=budget)
        keys = [shared_fleet.a.new_key(tenant="racing") for _ in servers]
    wait_until_synced(shared_fleet.a)

    def spend(number):
        while True:
            sent = time.monotonic()
            reply = servers[number].generate(keys[number], size - 1, 1)
            if "insufficient_quota" in reply.text:
                return
            if reply.status_code == 200:
                admitted[number].append((sent, time.monotonic()))
            time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        list(pool.map(spend, (0, 1)))
    total = size * sum(map(len, admitted))
    query = {"tenant": keys[0]["tenant"], "group_by": "none"}
    wait_for(lambda: size * shared_fleet.a.get("/usage", **query)["data"][0]["requests"] == total)
    first, final = sorted(admitted, key=lambda times: times[-1])
    unsynced = size * sum(end > final[-1][0] - SYNC_SECONDS for _, end in first)
    assert budget <= total <= budget + unsynced < 2 * budget


@pytest.mark.long
def test_a_trainer_comes_first_and_failures_and_concurrent_updates_converge(fleet):
    a, b = fleet.pair()
    reference = {name: fleet.checkpoint(name) for name in ("one", "two", "three", "spoilt")}

    def load(server, name, source=None):
        server.create("/weight-versions", version=name, model_path=source or name)

    control(b, "/begin_weight_update")
    load(a, "one")
    wait_for(lambda: node_row(b)["weights_error"] == "a trainer has an update open")
    control(b, "/update_weights_from_disk", model_path="two", weight_version="two")
    control(b, "/end_weight_update")
    wait_for(lambda: weight_version(a) == "two")
    assert_serves(a, "two", reference["two"])
    assert commits(b) == 1

    control(b, "/pause_generation")
    load(a, "spoilt")
    wait_for(lambda: node_row(b)["weights_error"] == "it is paused")
    file = fleet.shared / "spoilt/model.safetensors"
    original = file.read_bytes()
    shutil.copy(fleet.shared / "one/model.safetensors", file)
    control(b, "/continue_generation")
    wait_for(lambda: "files have changed" in (node_row(b)["weights_error"] or ""))
    file.write_bytes(original)
    assert_stable(a, b)
    assert_serves(b, "two", reference["two"])
    assert "'spoilt'" in b.get("/status")["weights_warning"]
    (failure,) = b.get("/audit", action="weights.follow", outcome="failed")["data"]
    assert failure["actor_name"] == node_row(b)["id"]
    assert a.admin.post("/weight-versions/spoilt/activate").status_code == 200
    wait_until_synced(a)
    assert_serves(b, "spoilt", reference["spoilt"])

    def activate(server, name):
        assert server.admin.post(f"/weight-versions/{name}/activate").status_code == 200

    with ThreadPoolExecutor() as pool:
        for calls in (
            (load, (a, b), ("left", "right"), ("one", "three")),
            (activate, (a, b), ("one", "two")),
        ):
            before = commits(a) + commits(b)
            list(pool.map(*calls))
            wait_for(lambda: weight_version(a) == weight_version(b))
            wait_until_synced(a)
            assert_stable(a, b)
            assert (probe(a), weight_version(a) in calls[2]) == (probe(b), True)
            assert commits(a) + commits(b) <= before + 4

    with frozen(a.children()["admin"]):  # A version that it learns of late is not the newest.
        push(a, fleet.shared / "one", "early")
        load(b, "late", "three")
        wait_for(lambda: node_row(b)["desired_weight_version"] == "late")
    wait_for(lambda: weight_version(a) == "late")
    assert_stable(a, b)
    assert weight_version(b) == "late"


@pytest.mark.long
def test_a_staged_activation_reaches_the_fleet_only_if_it_is_committed(fleet):
    a, b = fleet.pair()
    fleet.checkpoint("tuned")
    a.create("/weight-versions", version="tuned", model_path="tuned")
    wait_for(lambda: weight_version(b) == "tuned")
    for ends, expected in (["withdraw", "resume"], "tuned"), (["resume"], "default"):
        a.admin.post("/generation/pause")
        assert a.admin.post("/weight-versions/default/activate").json()["status"] == "staged"
        assert node_row(b)["desired_weight_version"] == "tuned"
        for end in ends:
            a.admin.post(f"/generation/{end}").raise_for_status()
        wait_for(lambda: weight_version(b) == expected)  # noqa: B023
        assert_stable(a, b)
        assert weight_version(a) == weight_version(b) == expected


@pytest.mark.long
def test_a_node_with_a_group_of_its_own_waits_for_its_trainer(fleet):
    a, b = fleet.pair("--weight-snapshots", 2)
    fleet.checkpoint("x")
    with (
        Trainer(fleet.shared / "x") as trainer,
        httpx.Client(base_url=a.url, headers=bearer(ADMIN_KEY), timeout=120) as to_a,
        httpx.Client(base_url=b.url, headers=bearer(ADMIN_KEY), timeout=120) as to_b,
    ):
        trainer.join(to_a, "a")
        trainer.join(to_b, "b")
        assert trainer.push(to_a, "a", [UP], weight_version="1").status_code == 200
        wait_for(lambda: "its own group 'b'" in (node_row(b)["weights_error"] or ""))
        assert trainer.push(to_b, "b", [UP], weight_version="1").status_code == 200
        wait_until_synced(a)
        assert_stable(a, b)
        assert (commits(a), commits(b)) == (1, 1)
        control(b, "/destroy_weights_update_group", group_name="b")
        assert trainer.push(to_a, "a", [NORM], weight_version="2").status_code == 200
        wait_for(lambda: weight_version(b) == "2")
        assert probe(a) == probe(b)


@pytest.mark.long
def test_a_new_node_catches_up_before_it_is_ready(fleet):
    a = fleet.enter_context(fleet.node("a", "--weight-snapshots", 2))
    reference = fleet.checkpoint("x")
    key = a.new_key(token_budget=100)
    a.generate(key)
    a.create("/adapters", name="x", source=str(save_adapter(fleet.model, fleet.shared / "lora")))
    push(a, fleet.shared / "x", "pushed")
    wait_for(lambda: node_row(a)["desired_weight_version"] == "pushed")
    with fleet.node("b") as b:
        assert b.log.index("Serving the weight version 'pushed'") < b.log.index("Ready in")
        assert_serves(b, "pushed", reference)
        assert b.generate(key).headers["x-ratelimit-remaining-tokens"] == "84"
        assert probe(b, lora_path="x") == probe(a, lora_path="x")
    assert len(nodes(a)) == 1
    assert a.admin.post("/weight-versions/default/activate").status_code == 200
    with fleet.node("b") as b:  # Its own weight registry names what the fleet has left behind.
        assert (weight_version(b), weight_version(a)) == ("default", "default")
    push(a, fleet.shared / "x", "lost", UP)
    wait_for(lambda: node_row(a)["desired_weight_version"] == "lost")
    shutil.rmtree(fleet.shared / "weights")
    with fleet.node("c") as c:
        assert "'lost' cannot be restored" in c.get("/status")["weights_warning"]
        assert_serves(c, "default", Reference(fleet.model).logprobs)


@pytest.mark.long
def test_weights_sync_between_nodes_that_shard_the_model_differently(fleet):
    a = fleet.enter_context(fleet.node("a", "--tp-size", 2, "--weight-snapshots", 2))
    b = fleet.enter_context(fleet.node("b", "--dp-size", 2, "--weight-snapshots", 2))
    for source, other, name in (a, b, "x"), (b, a, "y"):
        reference = fleet.checkpoint(name)
        push(source, fleet.shared / name, name)
        wait_for(lambda other=other, name=name: node_row(other)["weight_version"] == name)
        assert_stable(a, b)
        assert_serves(a, name, reference)
        for replica in 0, 1:
            assert_serves(b, name, reference, data_parallel_rank=replica)


@pytest.mark.long
def test_a_copy_stays_while_another_node_may_need_it(fleet):
    a, b = fleet.pair("--max-running-requests", 1)
    source = save_adapter(fleet.model, fleet.shared / "lora")
    digest = a.create("/adapters", name="x", source="lora")["digest"]
    copy = fleet.shared / f"adapters/{digest}.safetensors"
    importing = fleet.shared / "adapters/.import-elsewhere"
    importing.mkdir()
    wait_until_synced(a)
    with ThreadPoolExecutor() as pool:
        with send_and_hold(b, endless_body()):
            b.await_running(1)
            queued = pool.submit(probe, b, lora_path="x")
            wait_for(lambda: b.state()["num_waiting_reqs"] == 1)
            a.admin.delete("/adapters/x")
            time.sleep(13)  # Past the grace.
            assert copy.exists()
        assert queued.result()[1] == adapted(fleet.model, source).greedy(PROMPT, 6)
    wait_for(lambda: not copy.exists())
    assert importing.exists()


@pytest.mark.long
@pytest.mark.parametrize("end", ["killed", "frozen", "stopped"])
def test_another_node_finishes_a_batch_with_one_result_for_each_row(fleet, end):
    servers = fleet.pair("--max-running-requests", 4)
    count = 1000
    key = servers[0].new_key()
    wait_until_synced(servers[0])
    clients = {node: node.openai.with_options(api_key=key["secret"]) for node in servers}
    batch = submit(clients[servers[0]], [row(i, prompt=str(i), max_tokens=8) for i in range(count)])

    def done(server):
        return clients[server].batches.retrieve(batch.id).request_counts.completed

    wait_for(lambda: done(servers[0]) > 20)
    other, runner = sorted(servers, key=lambda server: "/v1/completions" in server.log)
    assert "/v1/completions" not in other.log
    processes = [psutil.Process(runner.process.pid), *runner.children().values()]
    if end == "frozen":
        with frozen(*processes):
            wait_for(lambda: "/v1/completions" in other.log)
    elif end == "killed":
        for process in processes:
            process.kill()
    else:
        runner.process.terminate()
    ended, results, errors = finish(clients[other], batch)
    assert ([int(result["custom_id"]) for result in results], errors) == ([*range(count)], [])
    assert (ended.request_counts.completed, "/v1/completions" in other.log) == (count, True)
    assert (other.usage(key)["requests"], spent(other, key)) == (count, ended.usage.total_tokens)


@pytest.mark.long
def test_a_batch_stays_with_nodes_that_know_its_key_and_its_model(fleet):
    a = fleet.enter_context(fleet.node("a", key=None))
    others = fleet.node("b"), fleet.node("c", "--served-model-name", "other", key=None)
    b, c = map(fleet.enter_context, others)
    key = a.new_key()
    control_key = bearer(a.admin_key)
    assert a.http.post("/release_memory_occupation", json={}, headers=control_key).is_success
    wait_for(lambda: node_row(a)["state"] == "asleep")
    own = submit(a.openai, [row(0)])
    client = a.openai.with_options(api_key=key["secret"])
    shared_batch = submit(client, [*map(row, range(9))])
    assert len(finish(client, shared_batch)[1]) == 9
    wait_for(lambda: (b.log.count("/v1/completions"), c.log.count("/v1/completions")) == (9, 0))
    assert a.openai.batches.retrieve(own.id).status == "validating"
    assert a.http.post("/resume_memory_occupation", json={}, headers=control_key).is_success
    assert len(finish(a.openai, own)[1]) == 1


@pytest.mark.long
def test_inference_goes_on_without_admin_or_the_database(endless, tmp_path):
    with Postgres() as postgres, Fleet(endless, postgres.new_database(), tmp_path) as fleet:
        a, b = fleet.pair()
        key = a.new_key(token_budget=100_030)
        wait_until_synced(a)
        with send_and_hold(a, endless_body(), key["secret"]):
            wait_for(
                lambda: b.generate(key, 1, 199_000).headers["x-ratelimit-remaining-tokens"] == "25"
            )
            postgres.stop()
        b.kill("admin")
        assert [node.generate(key).status_code for node in (a, b)] == [200, 200]
        wait_for(
            lambda: b.generate(key, 99, 1).status_code == 200
        )  # The other's reservation lapses.
        postgres.start()
        wait_for(lambda: {node.get("/status")["database"] for node in (a, b)} == {"up"})
        wait_for(lambda: a.usage(key)["requests"] == 4)
        left = str(100_030 - spent(a, key))
        for node in a, b:
            wait_for(
                lambda n=node: (
                    n.generate(key, 1, 199_000).headers["x-ratelimit-remaining-tokens"] == left
                )
            )


@pytest.mark.long
def test_a_node_that_freezes_with_a_lock_holds_nobody_up_for_long(fleet):
    code = (
        "import sys; from admin.db import database as db\n"
        "from admin.keys.store import next_revision\n"
        "with db.Database(sys.argv[1]).write() as s: next_revision(s); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        fleet.node("a") as a,
        subprocess.Popen([sys.executable, "-c", code, fleet.url], cwd=ROOT, **pipes) as stuck,
    ):
        stuck.stdout.readline()
        assert a.generate(a.new_key()).status_code == 200
        assert stuck.poll() is None


@pytest.mark.long
def test_a_wrong_clock_and_a_duplicate_name_mislead_nobody(fleet):
    site = fleet.folder / "site"
    site.mkdir()
    patch = "import time; now = time.time; time.time = lambda: now() + 3600"
    (site / "sitecustomize.py").write_text(patch)
    a = fleet.enter_context(fleet.node("a"))
    b = fleet.enter_context(fleet.node("b", env={"PYTHONPATH": str(site)}))
    fleet.checkpoint("x")
    b.create("/weight-versions", version="ahead", model_path="x")
    wait_for(lambda: weight_version(a) == "ahead")
    a.create("/weight-versions", version="later", model_path="x")
    wait_for(lambda: weight_version(b) == "later")
    shown = {(round(n["clock_offset"], -1), n["online"]) for n in nodes(b).values()}
    assert shown == {(0, True), (3600, True)}

    name = node_row(a)["id"]
    with psycopg.connect(fleet.url) as connection:
        connection.execute("UPDATE nodes SET start_id = 'duplicate' WHERE id = %s", [name])
    wait_for(lambda: len(nodes(a)) == 3)
    assert node_row(a)["id"].startswith(f"{name}+")


@pytest.mark.long
def test_a_folder_has_one_database_and_a_backup_has_the_folder(fleet, postgres):
    a, b = fleet.pair()
    saved = fleet.folder / "saved.zip"
    own = ["--data-dir", a.data, "--database-url", fleet.url]
    source = save_adapter(fleet.model, fleet.shared / "lora")
    a.create("/adapters", name="x", source="lora")
    file = b.openai.files.create(file=("f", b"kept"), purpose="user_data")
    serve = ["serve", fleet.model, "--port", 0, "--admin-port", 0, "--data-dir", fleet.folder / "c"]
    for args, error in [
        (["db", "backup", saved, *own], "name it with --shared-dir"),
        ([*serve, "--shared-dir", fleet.shared], "belongs to another database"),
        ([*serve, "--database-url", fleet.url, "--shared-dir", source], "is not the folder"),
    ]:
        done = command(*args)
        assert (done.returncode, error in done.stderr) == (1, True), done.stderr
    assert command("db", "backup", saved, *own, "--shared-dir", fleet.shared).returncode == 0

    def assert_restored(server):
        assert server.openai.files.content(file.id).content == b"kept"
        assert probe(server, lora_path="x")[1] == adapted(fleet.model, source).greedy(PROMPT, 6)

    a.admin.delete("/adapters/x")
    a.openai.files.delete(file.id)
    wait_for(lambda: not [*(fleet.shared / "adapters").iterdir()])
    assert command("db", "restore", saved, *own, "--shared-dir", fleet.shared).returncode == 0
    assert_restored(b)

    fleet.close()
    fleet.flags[1] = postgres.new_database()
    flags = "--data-dir", fleet.folder / "c/data", *fleet.flags
    assert command("db", "restore", saved, *flags).returncode == 0
    with fleet.node("c") as c:
        assert_restored(c)
