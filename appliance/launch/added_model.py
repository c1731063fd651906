"""The life of a model that admin has added: it is checked, fetched, run, and at last retired."""

import errno
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from appliance.config import process_configs
from appliance.config.deployments import Deployment, ModelConfigs
from appliance.config.engine import EngineConfig
from appliance.config.errors import first_line
from appliance.config.model_settings import inherited_settings, with_setting_names
from appliance.config.paths import Paths
from appliance.config.ranks import Rank, local_ranks
from appliance.config.settings import Settings
from appliance.launch.channel import Checked, Downloaded, Fetch, Read, StartEngine, StartReader
from appliance.launch.downloads import Downloads
from appliance.launch.placed_model import PlacedModel
from appliance.launch.process_manager import Death, Event, ProcessManager
from appliance.placement.claims import Claim
from appliance.placement.fit import Placed
from appliance.protocol.supervisor_status import ModelState, ModelStatus

log = logging.getLogger(__name__)
_MIN_RETRY_SECONDS = 5
_MAX_RETRY_SECONDS = 600


class AddedModel:
    """One deployment. After a failure it begins again with its files, with back-off."""

    def __init__(
        self, deployment: Deployment, appliance: Settings, paths: Paths, processes: ProcessManager
    ) -> None:
        self.deployment = deployment
        self.engines = PlacedModel(deployment.id, processes)
        self.engines.name = deployment.name
        self.is_described = False
        self.retry_at = 0.0
        self.retiring_since: float | None = None
        self.released_by: set[str] = set()  # The frontends that have no call for it left.
        self._values = inherited_settings(appliance) | deployment.settings
        self._values["served_model_name"] = [deployment.name]
        self._settings = Settings(**self._values)
        self._paths = paths.of_model(deployment.id)
        self._processes = processes
        self._reader = f"reader-{deployment.id}"
        self._is_reading = False
        self._stage: ModelState | None = "checking"  # None once its engines tell the state.
        self._failure: Death | None = None
        self._retry_seconds = _MIN_RETRY_SECONDS
        self._checked: Checked | None = None
        self._devices: tuple[int, ...] = ()
        self._progress: float | None = None

    @property
    def num_ranks(self) -> int:
        return self._settings.tp_size

    @property
    def is_being_checked(self) -> bool:
        return self._is_reading and self._stage == "checking"

    @property
    def is_due(self) -> bool:
        """Whether its files are to be read now."""
        if self._is_reading or self.retiring_since is not None:
            return False
        may_retry = not self.deployment.is_new and time.monotonic() >= self.retry_at
        return self._stage == "checking" or (self._stage == "failed" and may_retry)

    def follow(self, deployment: Deployment | None, *, has_namesake: bool) -> None:
        """Takes admin's present word on it. With None, it retires."""
        if deployment is None:
            self.retiring_since = self.retiring_since or time.monotonic()
        else:
            self.deployment = deployment
            self.retiring_since = None
            self.released_by.clear()
        self.engines.is_pinned = deployment is not None and deployment.is_pinned
        # While one deployment replaces another, each may have to wait for the other's turn.
        self.engines.may_sleep = has_namesake or not self.engines.is_pinned

    def read(self, downloads: Downloads) -> None:
        folder = downloads.folder_of(self.deployment) if self.deployment.is_from_hub else None
        Path(self._paths.runtime_dir).mkdir(exist_ok=True)
        self._stage = "checking"
        start = partial(
            StartReader,
            deployment=self.deployment,
            settings=self._values,
            download_folder=str(folder or ""),
            cache=str(downloads.cache or ""),
            paths=self._paths,
            telemetry=self._settings.telemetry(),
            name=f"reader of {self.deployment.name}",
        )
        self._processes.spawn(
            self._reader, "appliance.launch.reader_process", model=self.deployment.id
        )
        self._is_reading = True
        self._processes.start(self._reader, start)

    def on_checked(self, checked: Checked, devices: tuple[int, ...], refusal: str | None) -> None:
        self._checked = checked
        self._devices = devices
        self.engines.kind = checked.kind
        if refusal:
            self.fail(Death(refusal))
        elif self.deployment.is_only_checked:
            self._end_reader()
            self._stage = "checked"
        else:
            self._stage = "downloading" if checked.download_bytes else "starting"
            self._progress = 0 if checked.download_bytes else None
            self._processes.send(self._reader, Fetch())

    def handle(self, event: Event) -> None:
        match event.message:
            case Downloaded(num_bytes) if self._checked and self._is_reading:
                self._progress = round(min(num_bytes / self._checked.download_bytes, 1), 3)
            case Read() as read:
                self._end_reader()
                self._prepare_engines(read)
            case Death() as death if not death.was_ready:
                self.fail(death)
            case _:
                self.engines.handle(event)

    def placed(self) -> Placed | None:
        """From when it is known to fit, though its files may still be on their way."""
        if self._checked and self._stage in ("downloading", "starting"):
            name, is_pinned = self.deployment.name, self.deployment.is_pinned
            return Placed(name, self._checked.needs, self._devices, is_pinned, is_default=False)
        return self.engines.placed()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A full disk or a failed spawn fails this model, and not the appliance."""
        try:
            yield
        except OSError as error:
            self.fail(Death(first_line(error), is_disk_full=error.errno == errno.ENOSPC))

    def remove(self) -> None:
        log.info("%s has stopped", self.deployment.name)
        self._processes.remove(self._processes.names_of(self.deployment.id))
        shutil.rmtree(self._paths.runtime_dir, ignore_errors=True)

    def status(self) -> ModelStatus:
        status = self.engines.status()
        checked = self._checked
        if status.state == "ready" and not self._stage:
            self._retry_seconds = _MIN_RETRY_SECONDS
        failure = self._failure if self._stage == "failed" else None
        return replace(
            status,
            state=self._stage or status.state,
            error=failure and failure.reason,
            is_disk_full=bool(failure and failure.is_disk_full),
            commit=checked and checked.commit,
            download_bytes=checked.download_bytes if checked else 0,
            progress=self._progress if self._stage == "downloading" else None,
            is_described=self.is_described,
            is_retiring=self.retiring_since is not None,
            devices=self._devices,
            needs=status.needs or (checked and checked.needs),
        )

    def fail(self, death: Death) -> None:
        log.error("%s cannot be served: %s", self.deployment.name, death.reason)
        self._end_reader()
        self.engines.stop()
        self._stage = "failed"
        self._failure = death._replace(reason=with_setting_names(death.reason))
        self.retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _end_reader(self) -> None:
        if self._is_reading:
            self._processes.remove([self._reader])
        self._is_reading = False

    def _prepare_engines(self, read: Read) -> None:
        """Tells the frontends and admin of the model, and claims memory for it."""
        assert self._checked
        deployment, settings = self.deployment, self._settings
        source = deployment.source
        configs = ModelConfigs(
            frontend=process_configs.frontend_config(
                settings, model_path=source, model=read.model, text=read.text, grpc_address=""
            ),
            imports=process_configs.import_config(settings, source, read.model),
            telemetry=settings.telemetry(),
        )
        if not self.is_described:
            self._paths.model_configs.write_bytes(msgspec.msgpack.encode(configs))
        self.is_described = True
        vocabulary = str(self._paths.vocabulary)
        engine = process_configs.engine_config(settings, read.model, vocabulary, read.draft)
        updates = replace(
            engine.updates,
            folder=str(self._paths.data.model_versions / deployment.model_id),
            model_id=deployment.model_id,
        )
        engine = replace(engine, updates=updates)
        for rank, device in zip(local_ranks(settings), self._devices, strict=True):
            start = partial(self._start_message, engine, rank._replace(gpu_id=device))
            name = f"{rank.name}-{deployment.id}"
            self._processes.declare(name, "appliance.launch.engine_process", deployment.id, start)
        self.engines.claim = Claim(needs=self._checked.needs, devices=self._devices)
        self.engines.want(yields=not (deployment.is_new or deployment.is_pinned))
        self._stage = None

    def _start_message(self, engine: EngineConfig, rank: Rank) -> StartEngine:
        settings = self._settings
        engine = replace(engine, memory_limit=self.engines.memory_limit)
        return StartEngine(
            config=process_configs.rank_config(engine, settings, self._paths, rank, self.num_ranks),
            address=self._processes.engine_addresses(self.deployment.id)[0],
            telemetry=settings.telemetry(),
            name=f"{rank.name} of {self.deployment.name}",
        )
