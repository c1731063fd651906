"""The supervisor of `appliance serve`: starts the child processes, and alone handles signals."""

import logging
import os
import signal
import sysconfig
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from msgspec.structs import replace

from appliance.access.local_keys import local_keys
from appliance.config import process_configs
from appliance.config.errors import StartError
from appliance.config.frontend import TextConfig
from appliance.config.model import ModelInfo
from appliance.config.model_settings import check_listed_models
from appliance.config.parallel_checks import check_model
from appliance.config.paths import Paths
from appliance.config.private_files import write_private
from appliance.config.ranks import Rank, local_ranks
from appliance.config.settings import Settings
from appliance.launch import host
from appliance.launch.channel import StartAdmin, StartEngine, StartFrontend
from appliance.launch.models import Models
from appliance.launch.process_manager import EXIT_SECONDS, Death, ProcessManager
from appliance.launch.ready_message import curl_command, example_request
from appliance.launch.worker_node import answer_probes
from appliance.models.files.without_torch import hide_torch
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.telemetry.logs import tell_operator

log = logging.getLogger(__name__)
_DRAIN_POLL_SECONDS = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Stop(BaseException):
    """The exception that a stop signal raises, so that it ends a download as well as a wait."""


class _Ports:
    """The server's bound ports. A worker node has only the data port, for health probes."""

    def __init__(self, settings: Settings) -> None:
        self.data = host.Port(settings.host, settings.port, "--port")
        self.admin: host.Port | None = None
        self.grpc: host.Port | None = None
        if settings.node_rank == 0:
            self.admin = host.Port(settings.admin_host, settings.admin_port, "--admin-port")
        if settings.node_rank == 0 and settings.grpc_port is not None:
            self.grpc = host.Port(settings.host, settings.grpc_port, "--grpc-port", is_shared=True)


def _raise_stop(signal_number: int, frame: FrameType | None) -> None:
    raise _Stop


def serve(settings: Settings, on_ready: Callable[[str, str], None] | None = None) -> None:
    """Runs the server until SIGINT or SIGTERM.

    If given, `on_ready` gets the URLs of the data and admin ports, and no ready message is printed.
    """
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, _raise_stop)
    host.raise_open_file_limit()
    if settings.log_format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    ranks = local_ranks(settings)
    check_listed_models(settings)
    ports = _Ports(settings)
    host.make_data_folder(settings.data_dir)
    host.make_data_folder(settings.folders.shared, "--shared-dir")
    with host.runtime_folder() as runtime_dir:
        paths = Paths(str(settings.data_dir), runtime_dir, str(settings.folders.shared))
        paths.metrics.mkdir()
        processes = ProcessManager(paths, _child_environment(paths))
        models = Models(settings, paths, processes, ranks)
        try:
            ready_message = _Startup(settings, paths, processes, models, ranks, ports).run()
            if on_ready and ports.admin:
                on_ready(ports.data.url, ports.admin.url)
            else:
                tell_operator(ready_message, settings.telemetry())
            _run_then_drain(processes, models, settings.drain_timeout)
        except _Stop:  # During startup, or for the second time.
            pass
        finally:
            for signal_number in _STOP_SIGNALS:
                signal.signal(signal_number, signal.SIG_IGN)
            processes.stop()
    log.info("Stopped")


def _run_then_drain(processes: ProcessManager, models: Models, drain_seconds: float) -> None:
    try:
        while True:
            timeouts = processes.seconds_until_restart(), models.tick_seconds
            timeout = min((each for each in timeouts if each is not None), default=None)
            for name, death in _step(processes, models, timeout):
                if (delay := processes.restart_delay(name)) is not None:
                    log.error("Restarting the %s in %g s: %s", name, delay, death.reason)
            processes.restart_due()
    except _Stop:
        log.info("Draining for up to %g s; signal again to stop now", drain_seconds)
    # A worker node serves until node 0 has drained, and its ranks then exit with node 0's.
    role = "front" if processes.has_role("front") else "engine"
    deadline = time.monotonic() + drain_seconds + EXIT_SECONDS
    processes.begin_drain(role, drain_seconds)
    while processes.is_running(role) and time.monotonic() < deadline:
        _step(processes, models, _DRAIN_POLL_SECONDS)  # A model may have to wake for its requests.
    processes.stop(role)
    processes.begin_drain("admin", 0)  # Last, so that it can store the requests' usage.
    processes.stop("admin", EXIT_SECONDS)


def _step(
    processes: ProcessManager, models: Models, timeout: float | None
) -> list[tuple[str, Death]]:
    """Deals with what the children have to say, and returns those that have died."""
    events = processes.poll(timeout)
    for event in events:
        models.handle(event)
    models.advance()
    return [(event.name, event.message) for event in events if isinstance(event.message, Death)]


class _Startup:
    """The first start of all child processes.

    They are spawned before the model is read, so that their imports overlap with the reading.
    """

    def __init__(
        self,
        settings: Settings,
        paths: Paths,
        processes: ProcessManager,
        models: Models,
        ranks: list[Rank],
        ports: _Ports,
    ) -> None:
        self._settings = settings
        self._paths = paths
        self._processes = processes
        self._models = models
        self._ranks = ranks
        self._ports = ports
        self._started_at = time.monotonic()
        self._frontend_names = ["front"]
        self._frontend_names += [f"front-{i}" for i in range(1, settings.tokenizer_worker_num)]

    def run(self) -> str:
        """Returns the ready message, once every process is ready."""
        self._spawn()
        hide_torch()  # The imports below load `transformers`.
        from appliance.frontend.startup.model import read_model
        from appliance.models.files.model_info import choose_model

        model_path = choose_model(self._settings)
        model, text = read_model(model_path, self._settings)
        check_model(model.spec, self._ranks[0].parallel, self._settings)
        self._models.describe_default(self._settings.served_names(model_path)[0], model.kind)
        self._start_engines(model_path, model)
        if self._ports.admin:
            summary = self._start_servers(model_path, model, text, self._ports.admin)
        else:
            answer_probes(self._ports.data, self._processes)
            summary = f"node {self._settings.node_rank} of {model_path}"
        while not self._processes.are_all_ready:  # An error now is the user's to fix.
            for name, death in _step(self._processes, self._models, None):
                if self._processes.is_essential(name):
                    raise StartError(death.reason)
        return f"Ready in {self._elapsed_seconds():.1f} s: {summary}"

    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self._started_at

    def _spawn(self) -> None:
        processes = self._processes
        for rank in self._ranks:
            module = "appliance.launch.engine_process"
            processes.spawn(rank.name, module, model=DEFAULT_MODEL, replica=rank.replica)
        if self._ports.admin:
            for name in self._frontend_names:
                processes.spawn(
                    name, "appliance.launch.frontend_process", [self._ports.data.socket]
                )
            processes.spawn("admin", "admin.process", [self._ports.admin.socket])

    def _start_engines(self, model_path: str, model: ModelInfo) -> None:
        from appliance.models.files.draft import read_draft_model
        from appliance.telemetry.traces import find_collector

        settings = self._settings
        draft = read_draft_model(model, settings)
        self._processes.phases["read_model"] = round(self._elapsed_seconds(), 3)
        engine = process_configs.engine_config(settings, model, str(self._paths.vocabulary), draft)
        telemetry = settings.telemetry(model_path)
        find_collector(telemetry, os.environ)  # Reports a bad variable once, not in each child.

        def start_message(rank: Rank) -> StartEngine:
            limited = replace(engine, memory_limit=self._models.default.memory_limit)
            return StartEngine(
                config=process_configs.rank_config(
                    limited, settings, self._paths, rank, len(self._ranks)
                ),
                # It is new at each restart.
                address=self._processes.engine_addresses(DEFAULT_MODEL)[rank.replica],
                telemetry=telemetry,
                name=rank.name,
            )

        for rank in self._ranks:
            self._processes.start(rank.name, partial(start_message, rank))

    def _start_servers(
        self, model_path: str, model: ModelInfo, text: TextConfig | None, admin_port: host.Port
    ) -> str:
        """Starts the frontends and admin. Returns where they listen, and a request to try."""
        settings = self._settings
        data_port = self._ports.data
        grpc_address = self._ports.grpc.address if self._ports.grpc else ""
        example = example_request(text, model.pooling)
        telemetry = settings.telemetry(model_path)
        frontend = process_configs.frontend_config(
            settings, model_path=model_path, model=model, text=text, grpc_address=grpc_address
        )
        admin = process_configs.admin_config(
            settings,
            model_path=model_path,
            model=model,
            local_keys=local_keys(settings),
            admin_port=admin_port.number,
            data_url=data_port.url,
            example_route=example.route,
        )
        data_port.listen()
        admin_port.listen()
        for number, name in enumerate(self._frontend_names):
            start_frontend = partial(
                StartFrontend, frontend, self._paths, data_port.socket.fileno(), telemetry, number
            )
            self._processes.start(name, start_frontend)
        start_admin = partial(StartAdmin, admin, self._paths, admin_port.socket.fileno(), telemetry)
        self._processes.start("admin", start_admin)
        write_private(self._paths.data.admin_url, admin_port.url)

        lines = [f"{model_path} at {data_port.url}"]
        if grpc_address:
            lines.append(f"gRPC is at {grpc_address}")
        lines.append(f"The console and the admin API are at {admin_port.url}")
        lines.append(f"Try it:\n  {curl_command(settings, data_port.url, example)}")
        return "\n".join(lines)


def _child_environment(paths: Paths) -> dict[str, str]:
    kernels = paths.data.kernels
    defaults = {
        "TRITON_CACHE_DIR": str(kernels / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(kernels / "inductor"),
        "FLASHINFER_WORKSPACE_BASE": str(kernels),
        # Otherwise glibc unmaps each tensor of a CPU step, and page-faults it in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    }
    inherited = {name: value for name, value in os.environ.items() if _is_inherited(name, value)}
    # FlashInfer runs `ninja` by name, and our virtual environment may not have been activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    return defaults | inherited | {"PATH": path, "PROMETHEUS_MULTIPROC_DIR": str(paths.metrics)}


def _is_inherited(name: str, value: str) -> bool:
    """Whether children get an environment variable. They get their settings in a message."""
    if name.startswith("APPLIANCE_"):
        return False
    # Compose passes the variables that the user has not set as empty ones.
    is_unset = not value and name.startswith(("OTEL_", "HF_"))
    return not is_unset
