"""Cache groups: one class for each kind of state that layers keep for a sequence."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from appliance.config.cache_groups import (
    CacheGroupSpec,
    FullAttentionSpec,
    RecurrentStateSpec,
    SlidingWindowSpec,
)
from appliance.kv_cache.groups.base import CacheGroup
from appliance.kv_cache.groups.full_attention import FullAttentionGroup
from appliance.kv_cache.groups.recurrent_state import RecurrentStateGroup
from appliance.kv_cache.groups.sliding_window import SlidingWindowGroup

GROUP_CLASSES: Mapping[type[CacheGroupSpec], type[CacheGroup[Any]]] = MappingProxyType(
    {
        FullAttentionSpec: FullAttentionGroup,
        SlidingWindowSpec: SlidingWindowGroup,
        RecurrentStateSpec: RecurrentStateGroup,
    }
)
