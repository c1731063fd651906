"""`appliance serve`: starts the children, and alone handles signals."""

import logging
import os
import signal
import sysconfig
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from appliance.config.paths import Paths
from appliance.config.private_files import write_private
from appliance.config.settings import Settings
from appliance.launch import configs, host, welcome
from appliance.launch.channel import StartAdmin, StartEngine, StartFrontend
from appliance.launch.process_manager import ProcessManager
from appliance.launch.ranks import Rank, check_model, local_ranks
from appliance.launch.worker_node import answer_probes
from appliance.models.files.without_torch import hide_torch
from appliance.telemetry.logs import tell_operator

log = logging.getLogger(__name__)


class _Stop(BaseException):
    """Raised by a signal, so that it ends a download as well as a wait."""


class _Ports:
    def __init__(self, settings: Settings) -> None:
        self.data = host.Port(settings.host, settings.port, "--port")
        self.admin = self.grpc = None
        if not settings.node_rank:
            self.admin = host.Port(settings.admin_host, settings.admin_port, "--admin-port")
        if not settings.node_rank and settings.grpc_port is not None:
            self.grpc = host.Port(settings.host, settings.grpc_port, "--grpc-port", is_shared=True)


def _raise_stop(number: int, frame: FrameType | None) -> None:
    raise _Stop


def serve(settings: Settings, on_ready: Callable[[str, str], None] | None = None) -> None:
    """`on_ready` gets the two ports' URLs, in place of the welcome."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _raise_stop)
    host.raise_open_file_limit()
    if settings.log_format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    ranks = local_ranks(settings)
    ports = _Ports(settings)
    host.make_data_folder(settings.data_dir)
    host.make_data_folder(settings.folders.shared, "--shared-dir")
    with host.links_folder() as links:
        paths = Paths(str(settings.data_dir), links, str(settings.folders.shared))
        paths.metrics.mkdir()
        processes = ProcessManager(paths, _environment(paths))
        try:
            greeting = _start(settings, paths, processes, ranks, ports)
            if on_ready and ports.admin:
                on_ready(ports.data.url, ports.admin.url)
            else:
                tell_operator(greeting, settings.telemetry())
            try:
                processes.keep_running()
            except _Stop:
                log.info(
                    "Draining for up to %g s; signal again to stop now", settings.drain_timeout
                )
                processes.drain(settings.drain_timeout)
        except _Stop:
            pass
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            processes.stop()
    log.info("Stopped")


def _start(
    settings: Settings, paths: Paths, processes: ProcessManager, ranks: list[Rank], ports: _Ports
) -> str:
    started, data_port, admin_port = time.monotonic(), ports.data, ports.admin
    for rank in ranks:
        processes.spawn(rank.name, "appliance.launch.engine_process", replica=rank.replica)
    frontends = ["front", *(f"front-{i}" for i in range(1, settings.tokenizer_worker_num))]
    if admin_port:
        for frontend_name in frontends:
            processes.spawn(frontend_name, "appliance.launch.frontend_process", [data_port.socket])
        processes.spawn("admin", "admin.process", [admin_port.socket])

    hide_torch()
    from appliance.models.files.draft import read_draft_model
    from appliance.models.files.model_info import choose_model, read_model
    from appliance.telemetry.traces import find_collector

    name = choose_model(settings)
    model, text = read_model(name, settings)
    check_model(model.spec, ranks[0].parallel, settings)
    draft = read_draft_model(model, settings)
    processes.phases["read_model"] = round(time.monotonic() - started, 3)
    engine = configs.engine_config(settings, model, str(paths.vocabulary), draft)
    telemetry = settings.telemetry(name)
    find_collector(telemetry, os.environ)  # So that a bad variable is told once.

    def start_rank(rank: Rank) -> StartEngine:
        own = configs.rank_config(engine, settings, paths, rank, len(ranks))
        return StartEngine(own, processes.engine_address(rank.replica), telemetry, rank.name)

    for rank in ranks:
        processes.instruct(rank.name, partial(start_rank, rank))
    if not admin_port:
        answer_probes(data_port, processes)
        processes.await_ready()
        return f"Ready in {time.monotonic() - started:.1f} s: node {settings.node_rank} of {name}"

    grpc = ports.grpc.address if ports.grpc else ""
    frontend = configs.frontend_config(settings, name, model, text, grpc)
    keys, port = welcome.local_keys(settings), admin_port.socket.getsockname()[1]
    route, _ = welcome.first_call(text, model.pooling)
    admin = configs.admin_config(settings, name, model, keys, port, data_port.url, route)
    data_port.listen()
    admin_port.listen()
    for number, frontend_name in enumerate(frontends):
        listener = data_port.socket.fileno()
        processes.instruct(
            frontend_name, partial(StartFrontend, frontend, paths, listener, telemetry, number)
        )
    processes.instruct(
        "admin", lambda: StartAdmin(admin, paths, admin_port.socket.fileno(), telemetry)
    )
    write_private(paths.data.admin_url, admin_port.url)
    processes.await_ready()
    return (
        f"Ready in {time.monotonic() - started:.1f} s: {name} at {data_port.url}\n"
        + f"gRPC is at {grpc}\n" * bool(grpc)
        + f"The console and the admin API are at {admin_port.url}\n"
        f"Try it:\n  {welcome.example(settings, data_port.url, text, model.pooling)}"
    )


def _environment(paths: Paths) -> dict[str, str]:
    kernels = paths.data.kernels
    defaults = {
        "TRITON_CACHE_DIR": str(kernels / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(kernels / "inductor"),
        "FLASHINFER_WORKSPACE_BASE": str(kernels),
        # Otherwise glibc hands each of a CPU step's tensors back, and faults it in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    }
    # An empty variable counts as unset, as Compose passes those that the user has not set.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("APPLIANCE_") and (value or not name.startswith(("OTEL_", "HF_")))
    }
    # FlashInfer runs `ninja` by name, and our environment may not have been activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    return defaults | inherited | {"PATH": path, "PROMETHEUS_MULTIPROC_DIR": str(paths.metrics)}
