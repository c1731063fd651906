"""The supervisor's side of one model's engines: orders their memory, and follows their reports."""

import logging
import time

from msgspec.structs import replace

from appliance.launch.process_manager import Death, Event, ProcessManager
from appliance.placement.claims import ASLEEP, UNLOADED, Claim, Share
from appliance.placement.fit import Placed
from appliance.placement.policy import Placement
from appliance.protocol.memory import EngineUse, Grant
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelKind, ModelState, ModelStatus

log = logging.getLogger(__name__)
_RETRY_SECONDS = 1  # After an engine could not do as it was told.


class PlacedModel:
    """A deployment's engines, and its claim on the devices."""

    def __init__(self, deployment: str, processes: ProcessManager) -> None:
        self.name = deployment
        self.kind: ModelKind | None = None
        self.claim: Claim | None = None  # From when it can start.
        self.is_pinned = False
        self.may_sleep = True
        self._id = deployment
        self._is_default = deployment == DEFAULT_MODEL
        self._processes = processes
        self._uses: dict[int, EngineUse] = {}  # By replica, of those that are up.
        self._num_grants: dict[int, int] = {}  # That each has been sent.
        self._grants: dict[int, Grant] = {}  # The last of those.
        self._can_sleep = True
        self._is_shared = False
        self._has_refused = False
        self._next_order_at = 0.0
        self._num_sleeps = 0
        self._num_refusals = 0

    @property
    def memory_limit(self) -> int | None:
        """What an engine that starts now may take. The first start of all takes what is free."""
        return self.claim.bytes_in(self.claim.ordered) if self.claim and self._is_shared else None

    def placed(self) -> Placed | None:
        claim = self.claim
        if claim is None:
            return None
        stays = self.is_pinned or not self._can_sleep
        return Placed(self.name, claim.needs, claim.devices, stays, self._is_default)

    def adopt(self, use: EngineUse, devices: tuple[int, ...]) -> None:
        """Makes the claim of an engine that started before anything was placed."""
        share = _share_of(use)
        self.claim = Claim(
            needs=use.needs,
            devices=devices,
            can_unload=False,
            held=share,
            ordered=share,
            target=share,
        )

    def want(self, *, yields: bool = False) -> None:
        """Has the model woken, or loaded."""
        claim = self.claim
        if claim and claim.held.state != "awake":
            claim.yields = yields and (claim.yields or claim.waiting_since is None)
            claim.waiting_since = claim.waiting_since or time.monotonic()

    def sleep(self, placement: Placement) -> None:
        """Has the model sleep until its next request, if it can."""
        claim = self.claim
        is_awake = claim and claim.held.state == "awake" and claim.ordered != UNLOADED
        if claim and is_awake and self.may_sleep and placement.can_sleep(claim):
            claim.target = ASLEEP
        else:
            self._num_refusals += 1

    def stop(self) -> None:
        """Ends the engines, and gives up the claim."""
        self._unload()
        self.claim = None

    def handle(self, event: Event) -> None:
        claim = self.claim
        if claim is None or event.replica is None:
            return
        if isinstance(event.message, EngineUse):
            self._uses[event.replica] = event.message
            self._take_reports(claim)
        elif isinstance(event.message, Death):
            was_busy = claim.is_busy
            self._forget(event.replica)
            claim.is_locked = True  # It keeps its memory while it restarts.
            if claim.ordered.state != "awake":  # There is no room to start it in.
                self._unload()
                claim.held = claim.ordered = claim.target = UNLOADED
                claim.is_locked = claim.is_busy = False
                if was_busy or self._is_default:
                    self.want()

    def update_claim(self, *, may_start: bool) -> None:
        """Precedes each plan. While the server drains, no engine is started."""
        if claim := self.claim:
            claim.is_pinned = not self.may_sleep
            claim.will_be_pinned = self.is_pinned
            if claim.is_pinned:
                self.want()
            if claim.ordered == UNLOADED and not may_start:
                claim.waiting_since = None
                claim.target = UNLOADED

    def order(self, placement: Placement, *, is_shared: bool) -> None:
        """Starts or ends the engines, or tells them of their memory, as the target requires."""
        claim = self.claim
        assert claim
        self._is_shared = is_shared
        self._can_sleep = placement.can_sleep(claim)
        if self._is_changing() or time.monotonic() < self._next_order_at:
            return
        if claim.target != claim.ordered and placement.can_order(claim):
            self._change(claim)
        if claim.ordered != UNLOADED:
            self._send_grants(claim)

    def take_refusal(self) -> bool:
        """Whether an engine has kept other memory than it was told to, since the last call."""
        has_refused, self._has_refused = self._has_refused, False
        return has_refused

    def withdraw_target(self) -> None:
        if self.claim:
            self.claim.target = self.claim.ordered

    def status(self) -> ModelStatus:
        claim = self.claim
        status = ModelStatus(
            name=self.name,
            state=self._state(),
            kind=self.kind,
            is_described=True,
            is_pinned=self.is_pinned,
            can_sleep=self._can_sleep,
            engines=self._processes.engine_addresses(self._id),
            processes=self._processes.names_of(self._id),
            num_sleeps=self._num_sleeps,
            num_refusals=self._num_refusals,
        )
        if claim is None:
            return status
        has_copy = any(use.has_copy for use in self._uses.values())
        return replace(
            status,
            devices=claim.devices,
            needs=claim.needs,
            rank_bytes=claim.taken_bytes,
            host_bytes=claim.host_bytes if has_copy else 0,
        )

    def _state(self) -> ModelState:
        claim = self.claim
        if self._processes.is_engine_lost(self._id):
            return "failed"
        if claim and claim.ordered == UNLOADED:
            return "unloaded"
        if claim is None or not self._uses:
            return "starting"
        return "asleep" if claim.held == ASLEEP else "ready"

    def _is_changing(self) -> bool:
        """Whether an engine has yet to answer a grant."""
        uses = self._uses.items()
        return any(use.num_grants < self._num_grants.get(replica, 0) for replica, use in uses)

    def _change(self, claim: Claim) -> None:
        if claim.target == UNLOADED:
            log.info("Unloading %s", self.name)
            self._unload()
            self._num_sleeps += 1
            claim.held = claim.ordered = UNLOADED
            claim.is_locked = False
            if claim.is_busy:
                self.want()
            claim.is_busy = False
        elif claim.ordered == UNLOADED:
            claim.ordered = claim.target
            claim.is_locked = True
            self._processes.resume(self._id)
        elif len(self._uses) == len(self._processes.engine_addresses(self._id)):
            claim.ordered = claim.target

    def _send_grants(self, claim: Claim) -> None:
        is_awake = claim.ordered.state == "awake"
        for replica, use in self._uses.items():
            pool_bytes = claim.ordered.pool_bytes if is_awake else None
            if claim.ordered == claim.held:  # Replicas may differ a little, and can stay so.
                pool_bytes = use.pool_bytes if is_awake and use.pool_bytes else pool_bytes
            keeps_copy = claim.keeps_copy and self._is_shared and use.is_on_gpu
            grant = Grant(pool_bytes, keeps_copy, reports_use=self._is_shared)
            as_started = Grant(use.pool_bytes, reports_use=False)
            if grant != self._grants.get(replica, as_started):
                self._grants[replica] = grant
                self._num_grants[replica] = self._num_grants.get(replica, 0) + 1
                self._processes.send_to_engine(self._id, replica, grant)

    def _take_reports(self, claim: Claim) -> None:
        uses = self._uses.values()
        now = time.monotonic()
        claim.is_busy = any(use.is_busy for use in uses)
        claim.used_at = max(claim.used_at, *(now if use.is_busy else use.used_at for use in uses))
        claim.needed_pools = max(use.needed_pools for use in uses)
        claim.can_unload = not self._is_default and all(use.can_reload for use in uses)
        if len(uses) < len(self._processes.engine_addresses(self._id)):
            return
        claim.is_locked = any(use.is_locked for use in uses)
        if not self._is_changing():
            self._take_share(claim, max(uses, key=lambda use: use.pool_bytes or -1), now)
        if claim.is_busy:
            self.want()

    def _take_share(self, claim: Claim, use: EngineUse, now: float) -> None:
        share = _share_of(use)
        claim.needs = use.needs  # Its start has replaced the estimate.
        if share.state == "awake":
            claim.waiting_since = None
            if claim.held.state != "awake":
                claim.awake_since = claim.used_at = now
        elif claim.held.state == "awake":
            self._num_sleeps += 1
        if share != claim.ordered:
            if self._grants:  # Otherwise it has only started, and has divided its memory itself.
                self._has_refused = True
                self._num_refusals += 1
                self._next_order_at = now + _RETRY_SECONDS
                self._grants.clear()
            claim.ordered = claim.target = share
        claim.held = share

    def _unload(self) -> None:
        self._processes.suspend(self._id)
        for replica in list(self._uses):
            self._forget(replica)

    def _forget(self, replica: int) -> None:
        for by_replica in self._uses, self._num_grants, self._grants:
            by_replica.pop(replica, None)


def _share_of(use: EngineUse) -> Share:
    return ASLEEP if use.pool_bytes is None else Share("awake", use.pool_bytes)
