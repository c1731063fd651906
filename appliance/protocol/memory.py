"""How the supervisor and the engines of several models share the devices' memory."""

from msgspec import Struct


class MemoryNeeds(Struct, frozen=True, kw_only=True):
    """The bytes that one rank of a model takes. Its pools are those of KV pages and snapshots."""

    weights: int
    fixed: int  # While awake: the weights, a step, the adapters and the CUDA context.
    asleep: int  # What stays on the device meanwhile.
    min_pools: int
    context_pools: int  # With these, a request can have the model's whole context.
    max_pools: int

    @property
    def least(self) -> int:
        """The least with which the model is awake."""
        return self.fixed + self.min_pools


class Grant(Struct, frozen=True, tag=True):
    """The memory that an engine is to have. It answers with an `EngineUse`."""

    pool_bytes: int | None  # With None, it sleeps.
    keeps_copy: bool = False  # Of its weights in host memory, so that it can sleep at once.
    reports_use: bool = True  # An appliance's only model need not.


class EngineUse(Struct, frozen=True, kw_only=True, tag=True):
    """An engine's report of the memory that it holds, and of the demand for it."""

    needs: MemoryNeeds
    is_on_gpu: bool
    device_bytes: int  # What this rank could have had when it started.
    pool_bytes: int | None  # None while it sleeps.
    has_copy: bool = False
    num_grants: int = 0  # That it has dealt with.
    is_busy: bool = False  # Requests, or a trainer's command, run or wait.
    used_at: float = 0  # When it last was, on the monotonic clock.
    needed_pools: int = 0  # For the longest of those requests.
    is_locked: bool = False  # A trainer is at work, so its memory must stay as it is.
    can_reload: bool = True  # Its active weights can be read from disk again.
