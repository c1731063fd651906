"""How an engine's ranks find one another, and make sure that they were started alike."""

import ipaddress
import logging
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch

from appliance.config.errors import StartError
from appliance.config.parallel import ParallelConfig, RendezvousConfig
from appliance.protocol.channel import Channel, set_socket_timeout, split_address
from appliance.protocol.workers import RendezvousReply, RendezvousRequest

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1
_HANDSHAKE_SECONDS = 5
_MAX_MESSAGE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """What a rank has once all ranks have met."""

    config: RendezvousConfig
    sockets: dict[int, socket.socket]  # By the rank at the other end. A worker has rank 0's.
    store: Any  # The key-value store through which torch.distributed connects process groups.
    local_host: str  # This rank's address, as the others reach it.


def gather_ranks(
    parallel: ParallelConfig, config: RendezvousConfig, settings: dict[str, str]
) -> Rendezvous:
    """Waits for all ranks, which must have equal `settings`.

    Each rendezvous has a new store, so nothing of an engine that died is left in it.
    """
    deadline = time.monotonic() + config.timeout_seconds
    if config.is_remote:
        log.info("Waiting for the other ranks at %s", config.address)
    if parallel.rank == 0:
        return _host_rendezvous(parallel.world_size, config, settings, deadline)
    return _join_rendezvous(RendezvousRequest(parallel.rank, settings), config, deadline)


def _host_rendezvous(
    world_size: int, config: RendezvousConfig, settings: dict[str, str], deadline: float
) -> Rendezvous:
    with _listen(config) as listener:
        sockets = _accept_workers(listener, world_size, settings, deadline)
    if config.is_remote:
        store_listener = _bind(split_address(config.address)[0], port=0)
        store_name = str(store_listener.getsockname()[1])
        store = _open_store(
            config,
            store_name,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=store_listener.detach(),
        )
    else:
        store_name = f"{config.address}-store"
        Path(store_name).unlink(missing_ok=True)
        store = _open_store(config, store_name)
    for sock in sockets.values():
        _channel(sock, RendezvousRequest).send(RendezvousReply(store=store_name))
    local_host = _local_host(sockets[max(sockets)])  # If any rank is on another node, the last is.
    return Rendezvous(config=config, sockets=sockets, store=store, local_host=local_host)


def _accept_workers(
    listener: socket.socket, world_size: int, settings: dict[str, str], deadline: float
) -> dict[int, socket.socket]:
    sockets: dict[int, socket.socket] = {}
    while missing := [rank for rank in range(1, world_size) if rank not in sockets]:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            raise StartError(
                f"rank {missing[0]} did not come: start every node, or raise --dist-timeout"
            )
        readable, _, _ = select.select([listener, *sockets.values()], [], [], seconds_left)
        # A worker that waits sends nothing, so one that is readable has left, and may come again.
        sockets = {rank: sock for rank, sock in sockets.items() if sock not in readable}
        if listener not in readable:
            continue
        new_socket, _ = listener.accept()
        request = _read_request(new_socket)
        if not request:
            continue
        if refusal := _find_refusal(request, settings, is_duplicate=request.rank in sockets):
            for sock in new_socket, *sockets.values():
                _channel(sock, RendezvousRequest).send(RendezvousReply(refusal=refusal))
            raise StartError(refusal)
        sockets[request.rank] = new_socket
    return sockets


def _read_request(sock: socket.socket) -> RendezvousRequest | None:
    """A worker's first message. Anything else that connects, such as a probe, is closed."""
    set_socket_timeout(sock, _HANDSHAKE_SECONDS)
    with suppress(msgspec.DecodeError):
        request: RendezvousRequest | None = _channel(sock, RendezvousRequest).receive()
        if request:
            return request
    sock.close()
    return None


def _find_refusal(
    request: RendezvousRequest, settings: dict[str, str], *, is_duplicate: bool
) -> str | None:
    for name in settings | request.settings:
        ours = settings.get(name)
        theirs = request.settings.get(name)
        if ours != theirs:
            return (
                f"the ranks disagree on {name}, which is {str(ours)[:80]} on rank 0 and "
                f"{str(theirs)[:80]} on rank {request.rank}: "
                "give all nodes the same model and flags"
            )
    if is_duplicate:
        return f"rank {request.rank} came twice: give each node its own --node-rank"
    return None


def _join_rendezvous(
    request: RendezvousRequest, config: RendezvousConfig, deadline: float
) -> Rendezvous:
    """Tries until the deadline, since rank 0 may not listen yet, or may restart."""
    while (seconds_left := deadline - time.monotonic()) > 0:
        reply: RendezvousReply | None = None
        with suppress(OSError, msgspec.DecodeError):
            sock = _connect(config)
            set_socket_timeout(sock, seconds_left)
            channel = _channel(sock, RendezvousReply)
            channel.send(request)
            reply = channel.receive()
        if reply and reply.refusal:
            raise StartError(reply.refusal)
        if reply:
            store = _open_store(config, reply.store)
            local_host = _local_host(sock)
            return Rendezvous(config=config, sockets={0: sock}, store=store, local_host=local_host)
        time.sleep(_RETRY_SECONDS)
    raise StartError(
        f"the ranks did not meet at {config.address}: "
        "start every node, check --dist-init-addr, or raise --dist-timeout"
    )


def _connect(config: RendezvousConfig) -> socket.socket:
    if config.is_remote:
        return socket.create_connection(split_address(config.address), _HANDSHAKE_SECONDS)
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(config.address)
    return sock


def _listen(config: RendezvousConfig) -> socket.socket:
    if not config.is_remote:
        Path(config.address).unlink(missing_ok=True)
        return socket.create_server(config.address, family=socket.AF_UNIX)
    try:
        return _bind(*split_address(config.address))
    except (OSError, OverflowError) as error:
        raise StartError(
            f"cannot listen on {config.address} ({error}): --dist-init-addr must name node 0"
        ) from None


def _bind(host: str, port: int) -> socket.socket:
    """Listens on an IP address, or for a host name, on all addresses.

    To a machine, its own name often means its loopback, which the other nodes cannot reach.
    """
    try:
        is_ipv6 = host != "localhost" and ipaddress.ip_address(host).version == 6
    except ValueError:
        host = ""
        is_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=is_ipv6 and not host)


def _open_store(config: RendezvousConfig, name: str, **tcp_options: Any) -> Any:
    """Opens the store at a port of rank 0's machine, or with only one machine, in a file."""
    dist: Any = torch.distributed  # Its stubs lack most of this.
    timeout = timedelta(seconds=config.timeout_seconds)
    if config.is_remote:
        host, _ = split_address(config.address)
        return dist.TCPStore(host, int(name), timeout=timeout, **tcp_options)
    store = dist.FileStore(name)
    store.set_timeout(timeout)
    return store


def _local_host(sock: socket.socket) -> str:
    if sock.family == socket.AF_UNIX:
        return "127.0.0.1"
    return str(sock.getsockname()[0]).removeprefix("::ffff:")  # IPv4, through a dual-stack socket.


def _channel(sock: socket.socket, incoming: type[Any]) -> Channel[Any]:
    return Channel(sock, msgspec.msgpack.Decoder(incoming), _MAX_MESSAGE_BYTES)
