"""How a hybrid model's memory is divided between recurrent states and KV."""

import pytest

from appliance.config.cache_groups import RecurrentStateSpec, StateLimits
from appliance.config.recurrent import ShortConvSpec
from appliance.kv_cache.groups.base import MemoryBudget
from appliance.kv_cache.groups.recurrent_state import RecurrentStateGroup

MIB = 1 << 20


def divide(*, gib, token_kib, ratio=None):
    """Returns the slots, and the tokens of KV that are left, for states of 64 MiB."""
    mixer = ShortConvSpec(conv_channels=8, conv_width=3, bias=False)
    limits = StateLimits(memory_ratio=ratio)
    spec = RecurrentStateSpec(layers=(0,), mixer=mixer, max_drafts=0, limits=limits)
    sizes = {"num_bytes": gib << 30, "full_attention_page_bytes": 16 * token_kib << 10}
    sizes |= {"step_tokens": 8192, "context_length": 262_144}
    slots = RecurrentStateGroup.affordable_slots(
        spec, 64 * MIB, MemoryBudget(**sizes, num_slots=256)
    )
    claim = RecurrentStateGroup.claim_memory(spec, 64 * MIB, MemoryBudget(**sizes, num_slots=slots))
    return slots, ((gib << 30) - (slots + claim.num_pages) * 64 * MIB) // (token_kib << 10)


def test_a_model_with_little_kv_gets_more_slots_that_each_keep_8192_tokens():
    slots, tokens = divide(gib=28, token_kib=20)
    assert slots > divide(gib=28, token_kib=20, ratio=0.9)[0]
    assert tokens / slots == pytest.approx(8192, rel=0.05)


def test_more_slots_never_shorten_the_context():
    assert divide(gib=11, token_kib=20)[1] == pytest.approx(262_144, abs=64 * MIB / 20_480)
    assert divide(gib=8, token_kib=20) == divide(gib=8, token_kib=20, ratio=0.9)


def test_a_model_with_much_kv_keeps_the_least_default():
    assert divide(gib=40, token_kib=64) == divide(gib=40, token_kib=64, ratio=0.9)
