"""The scheduler and the cache, on a fake device whose KV cell is a hash of its context."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from appliance.kv_cache.groups.sliding_window import min_pages
from appliance.protocol.output import FinishReason
from appliance.protocol.plan import NO_TOKEN, PAGE_SIZE, StepResult
from appliance.protocol.request import Identity, LogprobOptions, Request, Sampling
from tests.support.rig import VOCABULARY, Rig, cells, naive_output, request, window_spec


def random_request(rng, next_id, prefixes, capacity):
    prefix = rng.choice(prefixes)
    prompt = prefix[: rng.randint(0, len(prefix))]
    prompt += rng.choices(range(VOCABULARY), k=rng.randint(0, 20))
    prompt = prompt[: capacity - 1] or [0]
    count = min(rng.choice([0, 1, 2, 17, 40]), capacity - len(prompt))
    return Request(
        next_id,
        prompt,
        Sampling(count, stop_ids=frozenset(rng.choice([[], [], [0]])), seed=rng.getrandbits(64)),
        n=rng.choice([1, 1, 1, 3]),
        logprob_options=rng.choice([None, None, LogprobOptions(0, rng.randint(0, len(prompt)))]),
        identity=Identity(rng.choice(["", "", "other"])),
        priority=rng.choice([0, 0, 0, 1, -1]),
        weight=rng.choice([1, 1, 3]),
    )


# Each has the windows of its sliding-window groups, and the rig's other options.
CONFIGS = [
    *[((), {})] * 8,
    *[((window,), {}) for window in (1, 5, 16, 17, 40)],
    *[
        (windows, options)
        for windows in ((), (17,))
        for options in ({"attn_dp_size": 2}, {"pp_size": 3}, {"host_pages": 9})
    ],
    ((), {"attn_dp_size": 3, "pp_size": 2}),
    ((5,), {"host_pages": 40, "pp_size": 2}),
    ((5, 40), {}),
    ((17, 33), {"host_pages": 20}),
    *[((), {"snapshots": count}) for count in (1, 3, 40)],
    ((), {"snapshots": 4, "pp_size": 2}),
    ((), {"snapshots": 2, "host_pages": 30}),
    ((17,), {"snapshots": 5, "host_pages": 30}),
]


def run_random_traffic(rig, rng, capacity):
    """Adds, flushes and aborts at random until all ends. Returns the requests and aborted ids."""
    prefixes = [rng.choices(range(VOCABULARY), k=70) for _ in range(2)]
    requests = []
    aborted = set()
    num_sequences = 0
    for _ in range(14):
        requests.append(random_request(rng, num_sequences, prefixes, capacity))
        rig.scheduler.add(requests[-1])
        num_sequences += requests[-1].n
        for _ in range(rng.choice([0, 0, 1, 5, 30])):
            rig.step()
        if rng.random() < 0.1:
            rig.scheduler.flush(rng.choice([None, "", "other"]))
        if rng.random() < 0.25:
            victim = rng.randrange(num_sequences)
            aborted.add(victim)
            rig.scheduler.abort([victim])
    rig.drain()
    assert sorted(rig.finished) == list(range(num_sequences))
    return requests, aborted


def expected_prompt_logprobs(rig, sent, index):
    """Returns a sample's prompt logprobs, which on the fake device are the prompt's KV cells.

    A sample has them only if all its earlier siblings were aborted before their prefill ended.
    """
    earlier = [rig.replies[sent.id + i].last for i in range(index)]
    is_first_to_prefill = all(
        last.finish is FinishReason.ABORT and last.prompt_tokens < len(sent.prompt)
        for last in earlier
    )
    if not (sent.logprob_options and is_first_to_prefill):
        return []
    return cells(sent.prompt, sent.identity.tenant)[sent.logprob_options.prompt_from : -1]


@pytest.mark.parametrize(
    ("batch", "windows", "options"), [(i, *config) for i, config in enumerate(CONFIGS)], ids=str
)
def test_outputs_equal_a_naive_loop_and_nothing_leaks(batch, windows, options):
    seen = Counter()
    is_hybrid = "snapshots" in options
    for seed in range(batch * 50, batch * 50 + 50):
        rng = random.Random(seed)
        pages = rng.choice([1, 3, 6, 10, 60])
        rig = Rig(
            pages=pages,
            slots=rng.choice([1, 3, 8]),
            step_tokens=rng.choice([1, 7, 32, 200]),
            depth=rng.choice([1, 2, 3]),
            prefix_caching=rng.random() < 0.85,
            drafter=[None, "ngram", None, 0.8][seed % 4],
            pace=[0, 0, 16][seed % 3],
            windows={
                window: min(pages, min_pages(window_spec(window, is_hybrid)) + seed % 3 * 4)
                for window in windows
            },
            **options,
        )
        requests, aborted = run_random_traffic(rig, rng, pages * PAGE_SIZE)
        for sent in requests:
            for index in range(sent.n):
                reply = rig.replies[sent.id + index]
                expected = naive_output(sent, index)
                seen.update(preempted=reply.last.preemptions, cached=reply.last.cached_tokens)
                seen.update(accepted=reply.accepted, rejected=reply.drafts - reply.accepted)
                if reply.last.finish is FinishReason.ABORT:
                    assert sent.id + index in aborted
                    assert reply.tokens == expected[: len(reply.tokens)], seed
                    continue
                assert reply.tokens == expected, seed
                stopped = bool(expected) and expected[-1] in sent.sampling.stop_ids
                assert reply.last.finish is (FinishReason.STOP if stopped else FinishReason.LENGTH)
                prompt_logprobs = [entry.logprob for entry in reply.prompt_logprobs]
                assert prompt_logprobs == expected_prompt_logprobs(rig, sent, index), seed
        seen.update(copies=sum(len(plan.copies + plan.state_loads) for plan in rig.plans))
        seen.update(restores=sum(len(plan.restores) for plan in rig.plans))
        if rig.connector:
            rig.drain_connector()
            assert rig.store.table.num_available == options["host_pages"]
            assert len(rig.announced) * PAGE_SIZE <= rig.scheduler.load().kv_tokens_cached
    assert bool(seen["restores"]) == ("host_pages" in options)
    assert min(seen[k] for k in ("preempted", "cached", "copies", "accepted", "rejected")) > 0


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("length", [1, 37, 48])
def test_n_samples_compute_the_prompt_once(length, prefix_caching):
    rig = Rig(depth=2, prefix_caching=prefix_caching)
    rig.scheduler.add(request(0, range(length), count=1, n=6))
    rig.drain()
    assert sum(sum(plan.query_lens) for plan in rig.plans) == length + 5


def test_a_prefix_is_reused_to_the_token_within_one_identity_only():
    rig = Rig()
    requests = [
        request(0, range(50)),
        request(1, [*range(41), 99]),
        request(2, range(50)),
        request(3, range(50), identity=Identity("other")),
        request(4, range(50), identity=Identity(salt=("s",))),
    ]
    for sent in requests:
        rig.scheduler.add(sent)
        rig.drain()
    assert [rig.replies[sent.id].last.cached_tokens for sent in requests] == [0, 41, 49, 0, 0]


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = Rig(pages=7)
    for id, first in enumerate([100, 200, 100, 300, 100, 200]):
        rig.scheduler.add(request(id, range(first, first + 40), count=1))
        rig.drain()
    assert rig.replies[4].last.cached_tokens == 39
    assert rig.replies[5].last.cached_tokens < 39


def test_a_step_mixes_decodes_with_a_chunk_of_a_prompt():
    rig = Rig(step_tokens=32)
    rig.scheduler.add(request(0, range(5), count=20))
    rig.step()
    rig.scheduler.add(request(1, range(100, 170)))
    rig.drain()
    assert [plan.query_lens for plan in rig.plans[1:5]] == [[1, 31], [1, 31], [1, 8], [1, 1]]


def test_a_higher_priority_takes_the_slot_of_a_lower_one():
    rig = Rig(slots=1, depth=2)
    rig.scheduler.add(request(0, range(5), count=50))
    rig.step()
    for id, priority in (1, 0), (2, 1), (3, 5):
        rig.scheduler.add(request(id, range(5), priority=priority))
    rig.drain()
    assert rig.finished == [3, 2, 0, 1]


def test_a_full_cache_evicts_a_few_pages_ahead_of_the_next_prompt():
    rig = Rig(pages=100, step_tokens=200)
    for id in range(30):
        rig.scheduler.add(replace(request(id, [1] * 64, count=1), identity=Identity(str(id))))
        rig.drain()
    assert rig.scheduler.load().kv_tokens_cached == 97 * PAGE_SIZE


def test_a_row_with_no_finite_logit_fails_alone():
    scheduler = Rig().scheduler
    scheduler.add(request(0, [1, 2]))
    scheduler.add(request(1, [3, 4]))
    scheduler.plan()
    scheduler.commit(StepResult([NO_TOKEN, 7]))
    outputs = [output for output in scheduler.outputs.take()[0] if not output.admitted]
    assert [(o.tokens, o.finish) for o in outputs] == [([], FinishReason.ERROR), ([7], None)]
    scheduler.check()


def test_a_flush_under_load_forgets_one_tenants_prefixes_and_harms_nobody():
    rig = Rig(depth=2)
    prompt = range(40)
    running = [request(0, prompt, 30, "a"), request(1, prompt, 30, "b")]
    for sent in running:
        rig.scheduler.add(sent)
    for _ in range(5):
        rig.step()
    assert rig.scheduler.flush("a") == 40
    rig.drain()
    for id, tenant in (2, "a"), (3, "b"):
        rig.scheduler.add(request(id, prompt, tenant=tenant))
    rig.drain()
    assert [rig.replies[id].last.cached_tokens for id in (2, 3)] == [0, 39]
    assert [rig.replies[sent.id].tokens for sent in running] == [
        naive_output(sent, 0) for sent in running
    ]
    assert rig.scheduler.flush() > 0
    assert rig.scheduler.load().kv_tokens_cached == 0


def test_a_long_request_holds_a_window_and_its_next_turn_is_cached():
    rig = Rig(pages=400, depth=2, windows={100: 40})
    first = request(0, range(3000), count=500)
    rig.scheduler.add(first)
    held = []
    while not rig.scheduler.is_idle:
        rig.step()
        held.append(rig.scheduler.load().group_tokens_in_use["sliding_window"])
    assert max(held) <= 100 + 2 * 64 + 3 * PAGE_SIZE
    assert max(held[-400:]) <= 100 + 3 * PAGE_SIZE
    turn = first.prompt + rig.replies[0].tokens[:-3] + [7, 7]
    for id, prompt in enumerate([turn, range(1500), range(1500)], 1):
        rig.scheduler.add(request(id, prompt))
        rig.drain()
    # The window before position 1,500 had been evicted, and computing it again restores it.
    assert [rig.replies[id].last.cached_tokens for id in (1, 2, 3)] == [3497, 0, 1499]


@pytest.mark.parametrize(("pages", "window_pages"), [(64, 16), (16, 16)])
def test_sequences_that_all_run_out_of_pages_at_once(pages, window_pages):
    rig = Rig(pages=pages, windows={64: window_pages})
    requests = [request(id, [id] * 10, count=100) for id in range(4)]
    for sent in requests:
        rig.scheduler.add(sent)
    rig.drain()
    assert [rig.replies[sent.id].tokens for sent in requests] == [
        naive_output(sent, 0) for sent in requests
    ]
    assert any(reply.last.preemptions for reply in rig.replies.values())
