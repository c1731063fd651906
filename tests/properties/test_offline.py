"""Offline work takes only what live work leaves."""

from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.protocol.request import Identity
from tests.support.rig import Rig, naive_output, request

# Each says whether it is offline, its prompt and output tokens, and the steps before the next.
ARRIVALS = st.lists(
    st.tuples(st.booleans(), st.integers(1, 90), st.integers(1, 20), st.integers(0, 6)), max_size=14
)


@settings(max_examples=120)
@given(arrivals=ARRIVALS, depth=st.integers(1, 2), pages=st.sampled_from([8, 64]))
def test_any_mix_gives_the_right_outputs_and_no_step_shares_a_live_prompt(arrivals, depth, pages):
    rig = Rig(pages=pages, slots=4, depth=depth)
    requests = []
    for number, (is_offline, length, count, steps) in enumerate(arrivals):
        requests.append(request(number, [number] * length, count, is_offline=is_offline))
        rig.scheduler.add(requests[-1])
        for _ in range(steps):
            rig.step()
    rig.drain()
    assert [rig.replies[r.id].tokens for r in requests] == [naive_output(r, 0) for r in requests]
    is_offline = {}
    for plan in rig.plans:
        is_offline |= {a.slot: a.request.is_offline for a in plan.admissions}
        if any(not is_offline[slot] for slot in plan.slots[plan.num_decode_rows :]):
            assert not any(is_offline[slot] for slot in plan.slots)


def test_a_live_request_passes_a_full_batch_and_then_steps_stay_short():
    rig = Rig(slots=4, step_tokens=64)
    for number in range(30):
        rig.scheduler.add(request(number, [number] * 40, 30, is_offline=True))
    for _ in range(12):
        rig.step()
    assert max(sum(plan.query_lens) for plan in rig.plans) == 32
    assert rig.scheduler.load().offline == 4
    assert rig.scheduler.load().waiting == 0
    rig.scheduler.add(request(99, [1] * 20, 1))
    rig.step()
    rig.step()
    assert rig.finished == [99]
    before = len(rig.plans)
    for _ in range(50):
        rig.step()
    assert max(sum(plan.query_lens) for plan in rig.plans[before:]) == 2
    rig.drain()


def test_offline_rows_give_up_the_adapter_slot_that_a_live_request_needs():
    rig = Rig(adapter_slots=1)
    for number in range(3):
        rig.scheduler.add(
            request(number, [number] * 4, 200, identity=Identity(adapter="a"), is_offline=True)
        )
    for _ in range(5):
        rig.step()
    rig.scheduler.add(request(9, [1] * 4, 1, identity=Identity(adapter="b")))
    for _ in range(8):
        rig.step()
    assert rig.finished == [9]
    rig.drain()
