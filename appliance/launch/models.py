"""The supervisor's models: takes admin's list of them, and has each read, placed and run."""

import time
from collections import Counter

from appliance.config.deployments import Deployment
from appliance.config.host_memory import free_and_total_on_host
from appliance.config.paths import Paths
from appliance.config.ranks import Rank
from appliance.config.settings import Settings
from appliance.launch.added_model import AddedModel
from appliance.launch.channel import Checked, Deploy, Released, Sleep, Wanted
from appliance.launch.downloads import Downloads
from appliance.launch.placed_model import PlacedModel
from appliance.launch.process_manager import Death, Event, ProcessManager
from appliance.placement import fit
from appliance.placement.claims import UNLOADED, Claim
from appliance.placement.policy import Placement
from appliance.protocol.memory import EngineUse
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelKind

_TICK_SECONDS = 0.05
_MAX_READERS = 2  # That check a model at one time. Each takes a core, and imports torch.
_MAX_RETIRING_SECONDS = 3600
_HOST_SHARE = 0.5  # Of the host memory that is free at the start.


class Models:
    """Every deployment, the default's too. While that is the only one, nothing here runs."""

    def __init__(
        self, settings: Settings, paths: Paths, processes: ProcessManager, ranks: list[Rank]
    ) -> None:
        self._settings = settings
        self._paths = paths
        self._processes = processes
        self.default = PlacedModel(DEFAULT_MODEL, processes)
        self._default_ranks = ranks
        self._added: dict[str, AddedModel] = {}
        self._wanted: list[Deployment] | None = None  # Until admin has read the database.
        self._capacity: dict[int, int] = {}  # By device.
        self._is_on_gpu = False
        self._downloads = Downloads(settings)
        self._has_swept = False
        self._first_pool_bytes = 0  # Of the default model.
        limit = settings.max_sleeping_bytes
        self._max_host_bytes = (
            int(free_and_total_on_host()[0] * _HOST_SHARE) if limit is None else limit
        )

    @property
    def tick_seconds(self) -> float | None:
        """How soon `advance` is due if nothing happens."""
        claim = self.default.claim
        is_alone = not self._added and (
            claim is None or (claim.is_settled and claim.is_awake and not self._can_grow(claim))
        )
        return None if is_alone else _TICK_SECONDS

    def _can_grow(self, claim: Claim) -> bool:
        """Whether the default model has yet to take back what it gave to others."""
        rank_bytes = min(
            self._capacity[each] // claim.devices.count(each) for each in claim.devices
        )
        at_most = min(self._first_pool_bytes, claim.needs.max_pools, rank_bytes - claim.needs.fixed)
        return claim.held.pool_bytes < at_most

    def describe_default(self, name: str, kind: ModelKind) -> None:
        self.default.name = name
        self.default.kind = kind

    def handle(self, event: Event) -> None:
        message = event.message
        if isinstance(message, Deploy):
            self._wanted = message.deployments
            self.default.is_pinned = message.is_default_pinned
        elif isinstance(message, Wanted | Sleep | Released):
            self._handle_request(event.name, message)
        elif event.model == DEFAULT_MODEL:
            if isinstance(message, EngineUse) and not self._capacity:
                self._measure_devices(message)
            self.default.handle(event)
        elif model := self._added.get(event.model or ""):
            if isinstance(message, Checked):
                self._place(model, message)
            else:
                with model.guarded():
                    model.handle(event)

    def advance(self) -> None:
        """Takes each step that is due, and tells the frontends and admin of any change."""
        if self._capacity and self._wanted is not None:
            self._follow_admin(self._wanted)
        models = [self.default, *(model.engines for model in self._added.values())]
        self.default.may_sleep = not self.default.is_pinned
        for model in models:
            model.update_claim(may_start=self._processes.supervisor_status.state != "draining")
        is_shared = self.tick_seconds is not None
        placement = self._placement()
        if is_shared:
            placement.plan()
        for model in models:
            if model.claim:
                model.order(placement, is_shared=is_shared)
        if [model for model in models if model.take_refusal()]:  # Others counted on its memory.
            for model in models:
                model.withdraw_target()
        statuses = {DEFAULT_MODEL: self.default.status()}
        statuses |= {id_: model.status() for id_, model in self._added.items()}
        self._processes.publish_models(statuses, self._capacity, self._max_host_bytes)

    def _placement(self) -> Placement:
        models = [self.default, *(model.engines for model in self._added.values())]
        claims = [model.claim for model in models if model.claim]
        return Placement(claims, self._capacity, self._max_host_bytes, time.monotonic())

    def _handle_request(self, sender: str, message: Wanted | Sleep | Released) -> None:
        added = self._added.get(message.deployment)
        model = self.default if message.deployment == DEFAULT_MODEL else added and added.engines
        if isinstance(message, Released):
            if added:
                added.released_by.add(sender)
        elif isinstance(message, Wanted):
            if added and message.retries:
                added.retry_at = 0
            if model:
                model.want()
        elif model:
            model.sleep(self._placement())

    def _measure_devices(self, use: EngineUse) -> None:
        """The default model's first start shows what its devices have for all models."""
        self._is_on_gpu = use.is_on_gpu
        devices = tuple(rank.gpu_id if use.is_on_gpu else 0 for rank in self._default_ranks)
        rank_bytes = max(use.device_bytes, use.needs.fixed + (use.pool_bytes or 0))
        self._capacity = {device: rank_bytes * devices.count(device) for device in devices}
        self._first_pool_bytes = use.pool_bytes or 0
        self.default.adopt(use, devices)

    def _follow_admin(self, wanted: list[Deployment]) -> None:
        by_id = {deployment.id: deployment for deployment in wanted}
        for deployment in wanted:
            if deployment.id not in self._added:
                model = AddedModel(deployment, self._settings, self._paths, self._processes)
                self._added[deployment.id] = model
        names = Counter(
            model.deployment.name
            for model in self._added.values()
            if not model.deployment.is_only_checked
        )
        for id_, model in list(self._added.items()):
            model.follow(by_id.get(id_), has_namesake=names[model.deployment.name] > 1)
            self._fail_if_hopeless(model)
            if self._has_retired(model):
                model.remove()
                del self._added[id_]
                self._has_swept = False
        num_readers = sum(model.is_being_checked for model in self._added.values())
        due = [model for model in self._added.values() if model.is_due]
        due.sort(key=lambda model: (not model.deployment.is_pinned, not model.deployment.is_new))
        for model in due[: _MAX_READERS - num_readers]:
            with model.guarded():
                model.read(self._downloads)
        if not self._has_swept:
            self._downloads.keep_only(model.deployment for model in self._added.values())
            self._has_swept = True

    def _has_retired(self, model: AddedModel) -> bool:
        if model.retiring_since is None:
            return False
        is_overdue = time.monotonic() > model.retiring_since + _MAX_RETIRING_SECONDS
        is_released = model.released_by >= self._processes.serving_frontends()
        return is_overdue or is_released or not model.is_described

    def _placed_beside(self, name: str) -> list[fit.Placed]:
        placed = self.default.placed(), *(model.placed() for model in self._added.values())
        return [each for each in placed if each and each.name != name]

    def _fail_if_hopeless(self, model: AddedModel) -> None:
        """Ends the wait of a model that is to start, if the room has gone since its check."""
        claim, placed = model.engines.claim, model.engines.placed()
        if placed and claim and claim.waiting_since and claim.target == UNLOADED:
            others = self._placed_beside(placed.name)
            if reason := fit.refusal(placed._replace(is_pinned=False), others, self._capacity):
                model.fail(Death(reason))

    def _place(self, model: AddedModel, checked: Checked) -> None:
        """Chooses the devices of a model that has been checked, or refuses it."""
        utilization = self._settings.gpu_memory_utilization or 1
        for gpu, free_bytes in checked.free_gpu_bytes.items():
            self._capacity = {gpu: int(free_bytes * utilization)} | self._capacity
        name = model.deployment.name
        others = self._placed_beside(name)
        num_ranks = model.num_ranks
        is_shared = not self._is_on_gpu or self._settings.gpu_id_step == 0
        devices = fit.choose_devices(
            checked.needs, 1 if is_shared else num_ranks, others, self._capacity
        )
        devices *= num_ranks if is_shared else 1
        placed = fit.Placed(
            name, checked.needs, devices, model.deployment.is_pinned, is_default=False
        )
        refusal = fit.refusal(placed, others, self._capacity)
        if len(devices) < num_ranks:
            refusal = f"its tp_size is {num_ranks}, but the appliance sees {len(devices)} GPUs"
        model.on_checked(checked, devices, refusal)
