"""The scheduler and the cache, on a fake device whose KV cell is a hash of its context."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from appliance.kv_cache.groups.sliding_window import min_pages
from appliance.protocol.output import FinishReason
from appliance.protocol.plan import NO_TOKEN, PAGE_SIZE, StepResult
from appliance.protocol.request import Identity, LogprobOptions, Request, Sampling
from tests.support.rig import VOCABULARY, Rig, cells, naive, request


def random_request(rng, next_id, stems, capacity):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(0, len(stem))] + rng.choices(
        range(VOCABULARY), k=rng.randint(0, 20)
    )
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


FORMS = [
    *[((), {})] * 8,
    *[((window,), {}) for window in (1, 5, 16, 17, 40)],
    *[
        (w, form)
        for w in ((), (17,))
        for form in ({"attn_dp_size": 2}, {"pp_size": 3}, {"host_pages": 9})
    ],
    ((), {"attn_dp_size": 3, "pp_size": 2}),
    ((5,), {"host_pages": 40, "pp_size": 2}),
    ((5, 40), {}),
    ((17, 33), {"host_pages": 20}),
]


@pytest.mark.parametrize(
    ("batch", "windows", "form"), [(i, *f) for i, f in enumerate(FORMS)], ids=str
)
def test_outputs_equal_a_naive_loop_and_nothing_leaks(batch, windows, form):
    seen = Counter()
    for seed in range(batch * 50, batch * 50 + 50):
        rng = random.Random(seed)
        rig = Rig(
            pages=(pages := rng.choice([1, 3, 6, 10, 60])),
            slots=rng.choice([1, 3, 8]),
            step_tokens=rng.choice([1, 7, 32, 200]),
            depth=rng.choice([1, 2, 3]),
            share=rng.random() < 0.85,
            drafter=[None, "ngram", None, 0.8][seed % 4],
            pace=[0, 0, 16][seed % 3],
            windows={window: min(pages, min_pages(window) + seed % 3 * 4) for window in windows},
            **form,
        )
        stems = [rng.choices(range(VOCABULARY), k=70) for _ in range(2)]
        requests, aborted, ids = [], set(), 0
        for _ in range(14):
            requests.append(random_request(rng, ids, stems, pages * PAGE_SIZE))
            rig.scheduler.add(requests[-1])
            ids += requests[-1].n
            for _ in range(rng.choice([0, 0, 1, 5, 30])):
                rig.step()
            if rng.random() < 0.1:
                rig.scheduler.flush(rng.choice([None, "", "other"]))
            if rng.random() < 0.25:
                aborted.add(victim := rng.randrange(ids))
                rig.scheduler.abort([victim])
        rig.drain()

        assert sorted(rig.finished) == list(range(ids))
        for asked in requests:
            for index in range(asked.n):
                reply, expected = rig.replies[asked.id + index], naive(asked, index)
                seen.update(preempted=reply.last.preemptions, cached=reply.last.cached_tokens)
                seen.update(accepted=reply.accepted, rejected=reply.drafts - reply.accepted)
                if reply.last.finish is FinishReason.ABORT:
                    assert asked.id + index in aborted
                    assert reply.tokens == expected[: len(reply.tokens)], seed
                    continue
                assert reply.tokens == expected, seed
                stopped = bool(expected) and expected[-1] in asked.sampling.stop_ids
                assert reply.last.finish is (FinishReason.STOP if stopped else FinishReason.LENGTH)
                scored = []
                earlier = [rig.replies[asked.id + i].last for i in range(index)]
                led = all(
                    last.finish is FinishReason.ABORT and last.prompt_tokens < len(asked.prompt)
                    for last in earlier
                )
                if asked.logprob_options and led:
                    context = cells(asked.prompt, asked.identity.tenant)
                    scored = context[asked.logprob_options.prompt_from : -1]
                assert [score.logprob for score in reply.prompt_logprobs] == scored, seed
        seen.update(copies=sum(len(plan.copies) for plan in rig.plans))
        seen.update(restores=sum(len(plan.restores) for plan in rig.plans))
        if rig.connector:
            rig.drain_connector()
            assert rig.store.table.num_available == form["host_pages"]
            assert len(rig.announced) * PAGE_SIZE <= rig.scheduler.load().kv_tokens_cached
    assert bool(seen["restores"]) == ("host_pages" in form)
    assert min(seen[k] for k in ("preempted", "cached", "copies", "accepted", "rejected")) > 0


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("length", [1, 37, 48])
def test_n_samples_compute_the_prompt_once(length, share):
    rig = Rig(depth=2, share=share)
    rig.scheduler.add(request(0, range(length), count=1, n=6))
    rig.drain()
    assert sum(sum(plan.query_lens) for plan in rig.plans) == length + 5


def test_a_prefix_is_reused_to_the_token_within_one_identity_only():
    rig = Rig()
    asked = [
        request(0, range(50)),
        request(1, [*range(41), 99]),
        request(2, range(50)),
        request(3, range(50), identity=Identity("other")),
        request(4, range(50), identity=Identity(salt=("s",))),
    ]
    for one in asked:
        rig.scheduler.add(one)
        rig.drain()
    assert [rig.replies[one.id].last.cached_tokens for one in asked] == [0, 41, 49, 0, 0]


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


def test_a_full_cache_gives_up_a_small_share_ahead_of_the_next_prompt():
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
    rig, prompt = Rig(depth=2), range(40)
    running = [request(0, prompt, 30, "a"), request(1, prompt, 30, "b")]
    for one in running:
        rig.scheduler.add(one)
    for _ in range(5):
        rig.step()
    assert rig.scheduler.flush("a") == 40
    rig.drain()
    for id, tenant in (2, "a"), (3, "b"):
        rig.scheduler.add(request(id, prompt, tenant=tenant))
    rig.drain()
    assert [rig.replies[id].last.cached_tokens for id in (2, 3)] == [0, 39]
    assert [rig.replies[one.id].tokens for one in running] == [naive(one, 0) for one in running]
    assert rig.scheduler.flush() > 0
    assert rig.scheduler.load().kv_tokens_cached == 0


def test_a_long_request_holds_a_window_and_its_next_turn_is_cached():
    rig, held = Rig(pages=400, depth=2, windows={100: 40}), []
    rig.scheduler.add(first := request(0, range(3000), count=500))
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
    asked = [request(id, [id] * 10, count=100) for id in range(4)]
    for one in asked:
        rig.scheduler.add(one)
    rig.drain()
    assert [rig.replies[one.id].tokens for one in asked] == [naive(one, 0) for one in asked]
    assert any(reply.last.preemptions for reply in rig.replies.values())
