"""The placement of models, against engines that take a while to do as they are told."""

import random
import sys

import pytest

from appliance.placement.claims import ASLEEP, UNLOADED, Claim, room_left
from appliance.placement.fit import Placed, choose_devices, refusal
from appliance.placement.policy import TURN_SECONDS, Placement
from appliance.protocol.memory import MemoryNeeds

TICK = 0.25


def needs(weights, min_pools=4, context_pools=16):
    return MemoryNeeds(
        weights=weights,
        fixed=weights + 2,
        asleep=1,
        min_pools=min_pools,
        context_pools=context_pools if min_pools else 0,
        max_pools=sys.maxsize if min_pools else 0,
    )


def model(weights, devices=(0,), min_pools=4, **fields):
    return Claim(needs=needs(weights, min_pools), devices=devices, **fields)


class Appliance:
    """Plays the supervisor and the engines. An order is carried out two ticks later."""

    def __init__(self, claims, capacity, host_bytes=10**6):
        self.claims = claims
        self.capacity = capacity
        self.host_bytes = host_bytes
        self.now = 100.0
        self.due = {}
        self.num_wakes = 0
        self.longest_wait = 0

    def run(self, seconds, busy=()):
        for _ in range(int(seconds / TICK)):
            self.tick(busy)

    def tick(self, busy):
        self.now += TICK
        for claim in self.claims:
            if self.now >= self.due.get(claim, self.now + 1):
                del self.due[claim]
                if claim.ordered.state == "awake" and claim.held.state != "awake":
                    self.num_wakes += 1
                    self.longest_wait = max(self.longest_wait, self.now - claim.waiting_since)
                    claim.waiting_since = None
                    claim.awake_since = claim.used_at = self.now
                claim.held = claim.ordered
            claim.is_busy = claim in busy
            if claim.is_busy:
                claim.used_at = self.now
            if (claim.is_busy or claim.is_pinned) and claim.held.state != "awake":
                claim.waiting_since = claim.waiting_since or self.now
        placement = Placement(self.claims, self.capacity, self.host_bytes, self.now)
        placement.plan()
        for claim in self.claims:
            if (
                claim not in self.due
                and claim.target != claim.ordered
                and placement.can_order(claim)
            ):
                claim.ordered = claim.target
                self.due[claim] = self.now + 2 * TICK
        self.check()

    def check(self):
        room = room_left(self.capacity, [(claim, claim.taken_bytes) for claim in self.claims])
        assert min(room.values()) >= 0
        asleep = [claim for claim in self.claims if claim.target == ASLEEP]
        copies = [claim for claim in self.claims if claim.keeps_copy]
        assert sum(claim.host_bytes for claim in asleep + copies) <= self.host_bytes
        for claim in self.claims:
            if claim.is_awake:
                assert claim.needs.min_pools <= claim.target.pool_bytes <= claim.needs.max_pools
            assert claim.is_awake or not (claim.is_pinned and claim.held.state == "awake")

    def use_in_order(self, *claims):
        for claim in claims:
            self.run(4, busy=[claim])
            assert claim.held.state == "awake"
            self.run(2)

    def states(self):
        return [claim.held.state for claim in self.claims]


def test_a_model_that_has_taken_all_memory_gives_an_embedder_only_what_that_needs():
    chat, embedder = model(16), model(1, min_pools=0)
    appliance = Appliance([chat, embedder], {0: 80})
    appliance.use_in_order(chat)
    assert chat.taken_bytes == 80
    appliance.run(4, busy=[chat, embedder])
    assert (chat.taken_bytes, embedder.taken_bytes, appliance.num_wakes) == (77, 3, 2)


def test_decoders_share_the_rest_equally_and_one_takes_it_back_only_when_it_is_idle():
    first, second = model(16), model(8)
    appliance = Appliance([first, second], {0: 80})
    appliance.use_in_order(first, second)
    assert first.held.pool_bytes == second.held.pool_bytes == 26
    appliance.claims.remove(second)
    appliance.run(60, busy=[first])
    assert first.held.pool_bytes == 26
    appliance.run(12)
    assert first.taken_bytes == 80


def test_the_least_recently_used_sleeps_and_no_model_whose_sleep_would_not_help():
    small, old, recent, new = model(1, min_pools=0), model(20), model(20), model(20)
    appliance = Appliance([small, old, recent, new], {0: 60})
    appliance.use_in_order(small, recent, old, recent, new)
    assert appliance.states() == ["awake", "asleep", "awake", "awake"]


def test_past_the_hosts_limit_the_least_recently_used_sleeper_is_unloaded():
    claims = [model(20), model(20), model(20)]
    appliance = Appliance(claims, {0: 40}, host_bytes=30)
    appliance.use_in_order(*claims)
    assert appliance.states() == ["unloaded", "asleep", "awake"]
    appliance.use_in_order(claims[0])
    assert appliance.states() == ["awake", "unloaded", "asleep"]


def test_two_busy_models_take_long_turns_and_a_gap_between_requests_ends_none():
    claims = [model(20), model(20)]
    appliance = Appliance(claims, {0: 40})
    for _ in range(120):
        appliance.run(0.5, busy=claims)
        appliance.run(0.5)
    assert 120 / (TURN_SECONDS + 2) <= appliance.num_wakes <= 120 / TURN_SECONDS + 1
    assert appliance.longest_wait < TURN_SECONDS + 2


def test_a_long_request_keeps_its_room_and_a_trainers_model_all_of_its_memory():
    first, second = model(16), model(16)
    appliance = Appliance([first, second], {0: 80})
    appliance.use_in_order(first)
    first.is_locked = True
    appliance.run(60, busy=[second])
    assert (first.taken_bytes, second.held) == (80, UNLOADED)
    first.is_locked = False
    first.needed_pools = 38
    appliance.run(4, busy=[first, second])
    assert first.held.pool_bytes >= 38
    assert appliance.states() == ["awake", "awake"]


def test_a_pinned_model_starts_with_no_more_than_leaves_each_other_room_to_wake():
    first, pinned = model(30), model(8, will_be_pinned=True, is_pinned=True)
    first.held = first.ordered = first.target = ASLEEP
    appliance = Appliance([first, pinned], {0: 60})
    appliance.run(2)
    assert (pinned.held.state, pinned.taken_bytes) == ("awake", 60 - first.needs.least)


def test_a_model_that_comes_back_after_a_restart_puts_no_other_to_sleep():
    first, second = model(20), model(20, yields=True)
    appliance = Appliance([first, second], {0: 40})
    appliance.use_in_order(first)
    second.waiting_since = appliance.now
    appliance.run(30)
    assert (appliance.states(), second.waiting_since) == (["awake", "unloaded"], None)


@pytest.mark.parametrize("seed", range(25))
def test_no_device_is_overfilled_and_no_model_starves(seed):
    rng = random.Random(seed)
    capacity = dict.fromkeys(range(rng.randint(1, 3)), 48)
    claims, placed = [], []
    for number in range(rng.randint(2, 7)):
        its_needs = needs(rng.randint(1, 40), rng.choice([0, 4]))
        devices = choose_devices(its_needs, rng.choice([1, 1, 2]), placed, capacity)
        candidate = Placed(str(number), its_needs, devices, rng.random() < 0.2, is_default=False)
        if refusal(candidate, placed, capacity) is None:
            placed.append(candidate)
            claims.append(Claim(needs=its_needs, devices=devices, is_pinned=candidate.is_pinned))
    appliance = Appliance(claims, capacity, host_bytes=rng.choice([0, 50, 1000]))
    bound = len(claims) * (TURN_SECONDS + 3)
    for _ in range(12):
        busy = [claim for claim in claims if rng.random() < 0.6]
        appliance.run(rng.choice([1, 3, 30]), busy)
        assert all(appliance.now - (c.waiting_since or appliance.now) < bound for c in claims)
    appliance.run(bound)
    assert all(claim.waiting_since is None and claim.is_settled for claim in claims)


def test_a_refusal_gives_the_figures_and_an_empty_gpu_is_chosen_first():
    gib = 2**30
    large = MemoryNeeds(
        weights=30 * gib,
        fixed=32 * gib,
        asleep=gib,
        min_pools=gib,
        context_pools=gib,
        max_pools=gib,
    )
    default = Placed("chat", large, (0,), is_pinned=False, is_default=True)
    new = Placed("new", large, (0,), is_pinned=False, is_default=False)
    assert refusal(new, [default], {0: 40 * gib}) is None
    message = refusal(new, [default._replace(is_pinned=True)], {0: 40 * gib})
    assert "it needs 33.00 GiB of a device, where 7.00 GiB can be had" in message
    message = refusal(new._replace(is_pinned=True), [default], {0: 40 * gib})
    assert "would keep 'chat' from waking, which needs 33.00 GiB and would have 7.00" in message
    assert choose_devices(large, 1, [default], {0: 80 * gib, 1: 60 * gib}) == (1,)
