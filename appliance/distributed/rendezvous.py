"""How an engine's ranks find one another, and make sure that they were started alike."""

import ipaddress
import logging
import select
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from appliance.config.errors import StartError
from appliance.config.parallel import ParallelConfig, RendezvousConfig
from appliance.protocol.channel import Channel, set_socket_timeout, split_address
from appliance.protocol.workers import Introduction, Welcome

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1
_GREETING_SECONDS, _GREETING_BYTES = 5, 1 << 20


class Rendezvous(NamedTuple):
    ends: dict[int, socket.socket]  # By the rank at the other end.
    store: Any
    host: str  # Our address, as the others reach it.


def gather_ranks(
    parallel: ParallelConfig, rendezvous: RendezvousConfig, traits: dict[str, str]
) -> Rendezvous:
    """Each meeting has a new store, so nothing of an engine that died is left in it."""
    deadline = time.monotonic() + rendezvous.seconds
    if rendezvous.is_remote:
        log.info("Waiting for the other ranks at %s", rendezvous.address)
    if parallel.rank:
        end, name = _join(parallel, rendezvous, traits, deadline)
        return Rendezvous({0: end}, _store(rendezvous, name), _host(end))
    with _listen(rendezvous) as listener:
        ends = _gather(listener, parallel, traits, deadline)
    store: Any
    if rendezvous.is_remote:
        own = _bind(split_address(rendezvous.address)[0], 0)
        name = str(own.getsockname()[1])
        store = _store(
            rendezvous, name, is_master=True, wait_for_workers=False, master_listen_fd=own.detach()
        )
    else:
        Path(name := f"{rendezvous.address}-store").unlink(missing_ok=True)
        store = _store(rendezvous, name)
    for end in ends.values():
        _channel(end, Introduction).send(Welcome(name))
    return Rendezvous(ends, store, _host(ends[max(ends)]))


def _gather(
    listener: socket.socket, parallel: ParallelConfig, traits: dict[str, str], deadline: float
) -> dict[int, socket.socket]:
    ends: dict[int, socket.socket] = {}
    while missing := [rank for rank in range(1, parallel.world_size) if rank not in ends]:
        if (left := deadline - time.monotonic()) <= 0:
            raise StartError(
                f"rank {missing[0]} did not come: start every node, or raise --dist-timeout"
            )
        ready = select.select([listener, *ends.values()], [], [], left)[0]
        ends = {rank: end for rank, end in ends.items() if end not in ready}  # These have left.
        if listener not in ready or not (guest := _greet(end := listener.accept()[0])):
            continue
        if refusal := _disagreement(guest, traits, guest.rank in ends):
            for each in end, *ends.values():
                _channel(each, Introduction).send(Welcome(refusal=refusal))
            raise StartError(refusal)
        ends[guest.rank] = end
    return ends


def _greet(end: socket.socket) -> Introduction | None:
    """None for anything else that connects, such as a probe."""
    set_socket_timeout(end, _GREETING_SECONDS)
    with suppress(msgspec.DecodeError):
        guest: Introduction | None = _channel(end, Introduction).receive()
        if guest:
            return guest
    end.close()
    return None


def _disagreement(guest: Introduction, traits: dict[str, str], is_twice: bool) -> str:
    for name in traits | guest.traits:
        if (ours := traits.get(name)) != (theirs := guest.traits.get(name)):
            return (
                f"the ranks disagree on {name}, which is {str(ours)[:80]} on rank 0 and "
                f"{str(theirs)[:80]} on rank {guest.rank}: give all nodes the same model and flags"
            )
    return f"rank {guest.rank} came twice: give each node its own --node-rank" * is_twice


def _join(
    parallel: ParallelConfig, rendezvous: RendezvousConfig, traits: dict[str, str], deadline: float
) -> tuple[socket.socket, str]:
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError, msgspec.DecodeError):
            if rendezvous.is_remote:
                end = socket.create_connection(split_address(rendezvous.address), _GREETING_SECONDS)
            else:
                (end := socket.socket(socket.AF_UNIX)).connect(rendezvous.address)
            set_socket_timeout(end, left)
            (channel := _channel(end, Welcome)).send(Introduction(parallel.rank, traits))
            if (welcome := channel.receive()) and welcome.refusal:
                raise StartError(welcome.refusal)
            if welcome:
                return end, welcome.store
        time.sleep(_RETRY_SECONDS)
    raise StartError(
        f"the ranks did not meet at {rendezvous.address}: "
        "start every node, check --dist-init-addr, or raise --dist-timeout"
    )


def _listen(rendezvous: RendezvousConfig) -> socket.socket:
    if not rendezvous.is_remote:
        Path(rendezvous.address).unlink(missing_ok=True)
        return socket.create_server(rendezvous.address, family=socket.AF_UNIX)
    try:
        return _bind(*split_address(rendezvous.address))
    except (OSError, OverflowError) as error:
        raise StartError(
            f"cannot listen on {rendezvous.address} ({error}): --dist-init-addr must name node 0"
        ) from None


def _bind(host: str, port: int) -> socket.socket:
    """A machine's own name often means its loopback to it, so a name stands for all addresses."""
    try:
        is_v6 = host != "localhost" and ipaddress.ip_address(host).version == 6
    except ValueError:
        host, is_v6 = "", socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_v6 else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=is_v6 and not host)


def _store(rendezvous: RendezvousConfig, name: str, **options: Any) -> Any:
    dist: Any = torch.distributed  # Its stubs lack most of this.
    timeout = timedelta(seconds=rendezvous.seconds)
    if rendezvous.is_remote:
        host = split_address(rendezvous.address)[0]
        return dist.TCPStore(host, int(name), timeout=timeout, **options)
    store = dist.FileStore(name)
    store.set_timeout(timeout)
    return store


def _host(end: socket.socket) -> str:
    if end.family == socket.AF_UNIX:
        return "127.0.0.1"
    return str(end.getsockname()[0]).removeprefix("::ffff:")


def _channel(end: socket.socket, incoming: type[Any]) -> Channel[Any]:
    return Channel(end, msgspec.msgpack.Decoder(incoming), _GREETING_BYTES)
