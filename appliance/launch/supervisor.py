"""`appliance serve`: starts the children, and alone handles signals."""

import logging
import os
import signal
import sysconfig
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from appliance.config.places import Places
from appliance.config.private_files import write_private
from appliance.config.settings import Settings
from appliance.launch import configs, host, welcome
from appliance.launch.channel import StartAdmin, StartEngine, StartFront
from appliance.launch.crew import Crew
from appliance.launch.follower_node import answer_probes
from appliance.launch.ranks import Rank, check_model, local_ranks
from appliance.launch.without_torch import hide_torch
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
        places = Places(str(settings.data_dir), links, str(settings.folders.shared))
        places.metrics.mkdir()
        crew = Crew(places, _environment(places))
        try:
            greeting = _start(settings, places, crew, ranks, ports)
            if on_ready and ports.admin:
                on_ready(ports.data.url, ports.admin.url)
            else:
                tell_operator(greeting, settings.telemetry())
            try:
                crew.keep_running()
            except _Stop:
                log.info(
                    "Draining for up to %g s; signal again to stop now", settings.drain_timeout
                )
                crew.drain(settings.drain_timeout)
        except _Stop:
            pass
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            crew.stop()
    log.info("Stopped")


def _start(settings: Settings, places: Places, crew: Crew, ranks: list[Rank], ports: _Ports) -> str:
    started, data_port, admin_port = time.monotonic(), ports.data, ports.admin
    for rank in ranks:
        crew.hire(rank.name, "appliance.launch.engine_role", replica=rank.replica)
    fronts = ["front", *(f"front-{i}" for i in range(1, settings.tokenizer_worker_num))]
    if admin_port:
        for front_name in fronts:
            crew.hire(front_name, "appliance.launch.front_role", [data_port.socket])
        crew.hire("admin", "admin.process", [admin_port.socket])

    hide_torch()
    from appliance.launch.draft_files import read_draft_model
    from appliance.launch.model_files import choose_model, read_model
    from appliance.telemetry.traces import find_collector

    name = choose_model(settings)
    model, text = read_model(name, settings)
    check_model(model.spec, ranks[0].place, settings)
    draft = read_draft_model(model, settings)
    crew.phases["read_model"] = round(time.monotonic() - started, 3)
    engine = configs.engine_config(settings, model, str(places.vocabulary), draft)
    telemetry = settings.telemetry(name)
    find_collector(telemetry, os.environ)  # So that a bad variable is told once.

    def start_rank(rank: Rank) -> StartEngine:
        own = configs.rank_config(engine, settings, places, rank, len(ranks))
        return StartEngine(own, crew.engine_address(rank.replica), telemetry, rank.name)

    for rank in ranks:
        crew.instruct(rank.name, partial(start_rank, rank))
    if not admin_port:
        answer_probes(data_port, crew)
        crew.await_ready()
        return f"Ready in {time.monotonic() - started:.1f} s: node {settings.node_rank} of {name}"

    grpc = ports.grpc.address if ports.grpc else ""
    front = configs.front_config(settings, name, model, text, grpc)
    keys, port = welcome.local_keys(settings), admin_port.socket.getsockname()[1]
    route, _ = welcome.first_call(text, model.pooling)
    admin = configs.admin_config(settings, name, model, keys, port, data_port.url, route)
    data_port.listen()
    admin_port.listen()
    for number, front_name in enumerate(fronts):
        listener = data_port.socket.fileno()
        crew.instruct(front_name, partial(StartFront, front, places, listener, telemetry, number))
    crew.instruct("admin", lambda: StartAdmin(admin, places, admin_port.socket.fileno(), telemetry))
    write_private(places.data.admin_url, admin_port.url)
    crew.await_ready()
    return (
        f"Ready in {time.monotonic() - started:.1f} s: {name} at {data_port.url}\n"
        + f"gRPC is at {grpc}\n" * bool(grpc)
        + f"The console and the admin API are at {admin_port.url}\n"
        f"Try it:\n  {welcome.example(settings, data_port.url, text, model.pooling)}"
    )


def _environment(places: Places) -> dict[str, str]:
    kernels = places.data.kernels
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
    return defaults | inherited | {"PATH": path, "PROMETHEUS_MULTIPROC_DIR": str(places.metrics)}
