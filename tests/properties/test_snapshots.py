"""Which prefixes of a hybrid model are reused, on a fake device whose state is a hash."""

import itertools
import random

import pytest
from msgspec.structs import replace

from appliance.kv_cache.groups.recurrent_state import SNAPSHOTS_PER_SLOT
from appliance.protocol.request import Identity
from tests.support.rig import VOCABULARY, Rig, naive_output, request


def ask(rig, prompt, count=1, **fields):
    """Runs one request to its end, and returns its output and the tokens that it found cached."""
    sent = request(len(rig.finished), prompt, count, **fields)
    rig.scheduler.add(sent)
    rig.drain()
    reply = rig.replies[sent.id]
    assert reply.tokens == naive_output(sent, 0)
    return reply.tokens, reply.last.cached_tokens


@pytest.mark.parametrize("windows", [None, {21: 60}], ids=["full", "sliding"])
@pytest.mark.parametrize("drafter", [None, 0.8])
def test_a_next_turn_recomputes_at_most_64_shared_tokens(drafter, windows):
    rng = random.Random(0)
    for _ in range(12):
        rig = Rig(pages=200, snapshots=8, depth=2, drafter=drafter, windows=windows)
        prompt = rng.choices(range(VOCABULARY), k=rng.randint(1, 100))
        shared = 0
        for _ in range(4):
            output, cached = ask(rig, prompt, rng.randint(1, 130))
            assert shared - 64 <= cached <= shared
            # The template keeps the reply, or drops its reasoning and what led up to that.
            kept = rng.choice(
                [prompt + output, prompt + output[:-1], prompt[: -rng.randint(1, 15)]]
            )
            shared = len(kept)
            prompt = [*kept, 9, *rng.choices(range(VOCABULARY), k=rng.randint(15, 40))]


@pytest.mark.parametrize("keeps_reply", [False, True])
def test_it_does_so_with_a_conversation_in_every_slot(keeps_reply):
    rng = random.Random(0)
    slots = 12
    rig = Rig(pages=1200, slots=slots, snapshots=SNAPSHOTS_PER_SLOT * slots, depth=2)
    ids = itertools.count()
    running = {}

    def send(shared, turn):
        prompt = [*shared, 9, *rng.choices(range(VOCABULARY), k=100)]
        sent = request(next(ids), prompt, rng.randint(100, 250))
        rig.scheduler.add(sent)
        running[sent.id] = prompt, len(shared), turn

    for _ in range(slots):
        send([], 1)
    while running:
        rig.step()
        for id in running.keys() & set(rig.finished):
            prompt, num_shared, turn = running.pop(id)
            reply = rig.replies[id]
            assert reply.last.cached_tokens >= num_shared - 64
            if turn < 3:
                send(prompt + reply.tokens if keeps_reply else prompt[:-2], turn + 1)


def test_a_shared_system_prompt_is_reused_from_its_third_use_and_by_no_other_tenant():
    rig = Rig(pages=200, snapshots=8)
    system = [1] * 405
    prompts = [system + [first] * 100 for first in (2, 3, 4, 0)]
    assert [ask(rig, prompt)[1] for prompt in prompts] == [0, 0, 400, 400]
    assert ask(rig, prompts[0], identity=Identity("other"))[1] == 0


def test_the_least_recently_used_snapshot_is_evicted_first():
    rig = Rig(snapshots=2)
    cached = [ask(rig, [first] * 50)[1] for first in (1, 2, 1, 3, 1, 2)]
    assert cached == [0, 0, 32, 0, 32, 0]
    assert rig.scheduler.load().snapshots_cached == 2


def test_a_long_reply_holds_two_snapshots_beside_the_prompts_and_leaves_one():
    rig = Rig(snapshots=50, depth=2)
    rig.scheduler.add(request(0, [1] * 50, count=600))
    held = set()
    while not rig.scheduler.is_idle:
        rig.step()
        held.add(rig.scheduler.load().snapshots_in_use)
    assert max(held) == 3
    assert rig.scheduler.load().snapshots_cached == 2  # With the prompt's.


def test_no_sequence_waits_for_a_snapshot():
    rig = Rig(pages=200, snapshots=1, step_tokens=1000)
    for id in range(8):
        rig.scheduler.add(request(id, [id] * 50, count=100))
    rig.drain()
    assert [len(plan.slots) for plan in rig.plans] == [8] * 100


def test_samples_of_one_prompt_go_on_from_its_snapshot():
    rig = Rig(snapshots=4, depth=2)
    rig.scheduler.add(replace(request(0, range(200), count=1), n=4))
    rig.drain()
    assert sum(plan.num_tokens for plan in rig.plans) == 200 + 3 * (200 - 176)


def test_a_snapshot_comes_back_from_host_memory():
    rig = Rig(pages=8, snapshots=1, host_pages=40)
    assert [ask(rig, [first] * 100)[1] for first in (1, 2, 3, 1, 2)] == [0, 0, 0, 80, 80]
