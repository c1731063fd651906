"""Which adapters are in device memory, on the fake device."""

import random

from appliance.protocol.output import FinishReason
from appliance.protocol.request import Identity
from tests.support.rig import Rig, naive_output, request


def lora_request(id, adapter, count=4, tenant="", **fields):
    return request(
        id, range(id % 3, 9), count, identity=Identity(tenant, adapter=adapter), **fields
    )


def test_outputs_equal_a_naive_loop_with_more_adapters_than_slots():
    loads = 0
    for seed in range(80):
        rng = random.Random(seed)
        rig = Rig(
            pages=rng.choice([3, 6, 60]),
            slots=rng.choice([1, 3, 8]),
            depth=rng.choice([1, 2, 3]),
            adapter_slots=rng.choice([1, 2, 5]),
            read_steps=rng.choice([0, 1, 7]),
        )
        # An adapter is as large as its name is long.
        names = ["", *(letter * rng.choice([1, 1, 3, 9]) for letter in "abcdefg")]
        requests = []
        aborted = set()
        for index in range(25):
            fields = {"n": rng.choice([1, 2]), "priority": rng.choice([0, 0, 1])}
            count = rng.choice([1, 5, 30])
            tenant = rng.choice(["", "other"])
            requests.append(lora_request(2 * index, rng.choice(names), count, tenant, **fields))
            rig.scheduler.add(requests[-1])
            for _ in range(rng.choice([0, 0, 1, 9])):
                rig.step()
            if rng.random() < 0.2:
                victim = rng.randrange(2 * index + 2)
                aborted.add(victim)
                rig.scheduler.abort([victim])
            if rng.random() < 0.1:
                rig.scheduler.adapters.pin(rng.sample(names[1:], 2))
        rig.drain()
        assert rig.scheduler.load().adapters_in_use == 0
        for sent in requests:
            for index in range(sent.n):
                if sent.id + index not in aborted:
                    assert rig.replies[sent.id + index].tokens == naive_output(sent, index), seed
        loads += rig.num_adapter_loads
    assert loads > 800


def test_a_busy_adapter_starves_no_other_and_the_base_model_never_waits():
    rig = Rig(adapter_slots=2)
    for id in range(200):  # Each adapter has an overlapping request at every step.
        rig.scheduler.add(lora_request(id, "ab"[id % 2], count=6))
        if id == 20:
            rig.scheduler.add(lora_request(1000, "c"))
            rig.scheduler.add(lora_request(1001, "", count=1))
        rig.step()
        assert id < 20 or 1001 in rig.finished
        assert id < 32 or 1000 in rig.finished
    rig.drain()


def test_others_decode_and_pass_while_an_adapter_is_read():
    rig = Rig(read_steps=20)
    rig.scheduler.add(lora_request(0, "a"))
    rig.scheduler.add(lora_request(1, "", count=10))
    rig.drain()
    assert rig.finished == [1, 0]


def test_a_pinned_adapter_is_loaded_unasked_and_outlasts_others():
    rig = Rig(adapter_slots=2)
    rig.scheduler.adapters.pin(["p"])
    rig.step()
    assert list(rig.scheduler.adapters) == ["p"]
    for id, name in enumerate("abcd"):
        rig.scheduler.add(lora_request(id, name))
    rig.drain()
    assert (list(rig.scheduler.adapters), rig.num_adapter_loads) == (["p", "d"], 5)


def test_an_adapter_that_cannot_be_read_or_cannot_fit_fails_its_requests_alone():
    rig = Rig()
    for id, name in (0, "unreadable"), (2, "x" * 99), (4, "a"):
        rig.scheduler.add(lora_request(id, name, n=2))
    rig.drain()
    finishes = [rig.replies[id].last.finish for id in range(6)]
    assert finishes == [FinishReason.ERROR] * 4 + [FinishReason.LENGTH] * 2


def test_a_flush_of_one_adapter_leaves_the_others_cached():
    rig = Rig()
    for id, name in enumerate(["a", "b", ""] * 2):
        if id == 3:
            assert rig.scheduler.flush(None, {"a"}) > 0
        rig.scheduler.add(lora_request(3 * id, name))
        rig.drain()
    assert [rig.replies[3 * id].last.cached_tokens for id in range(6)] == [0, 0, 0, 0, 8, 8]
