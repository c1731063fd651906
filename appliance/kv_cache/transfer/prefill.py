"""A prefill worker's side. It computes at once, and ends its reply when the pages have gone."""

import hmac
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

import msgspec

from appliance.config.errors import StartError
from appliance.config.kv_sharing import KVTransferConfig
from appliance.kv_cache.offload.host_table import HostEntry
from appliance.kv_cache.offload.offloader import KVOffloader
from appliance.kv_cache.radix_tree import PrefixKey
from appliance.kv_cache.transfer import messages
from appliance.protocol.channel import Channel, set_socket_timeout
from appliance.protocol.commands import RefusedError
from appliance.protocol.output import FinishReason, Output
from appliance.protocol.plan import PrerequisiteError
from appliance.protocol.request import Request
from appliance.telemetry.metrics import KVTransferMetrics

_MOST_CONNECTIONS = 4096
_GREETING_SECONDS = 5
_MISMATCH = "the workers' KV differs: give both the same model, dtypes, ranks and drafts"
Outputs = dict[int, list[Output]]


@dataclass(eq=False)
class _Room:
    request: Request
    deadline: float
    has_partner: bool = False
    is_sending: bool = False
    last: Output | None = None  # Once it is computed; and then these too:
    weights: str = ""
    entries: list[HostEntry | None] = field(default_factory=list)
    fault: str | None = None  # Empty once the pages have arrived.


class BootstrapServer:
    """The engine's loop owns the rooms, and each connection has a thread."""

    def __init__(
        self,
        config: KVTransferConfig,
        replica: int,
        offloader: KVOffloader,
        abort: Callable[[int, PrerequisiteError], None],
        metrics: KVTransferMetrics,
    ) -> None:
        self._config = config
        self._replica = replica
        self._offloader = offloader
        self._abort = abort
        self._metrics = metrics
        self._by_number: dict[int, _Room] = {}
        self._by_id: dict[int, _Room] = {}
        self._changed = threading.Condition()
        self._connections = threading.Semaphore(_MOST_CONNECTIONS)
        port = config.port + replica
        try:
            family, *_, address = socket.getaddrinfo(config.host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            raise StartError(
                f"cannot listen on {config.host}:{port} ({error}): "
                "choose another --disaggregation-bootstrap-port"
            ) from None
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    @property
    def has_rooms(self) -> bool:
        return bool(self._by_id)

    def queue_lengths(self) -> tuple[int, int]:
        """Requests whose partner has not come, and those that only wait for their transfer."""
        rooms = self._by_id.values()
        return sum(not r.has_partner for r in rooms), sum(
            r.has_partner and bool(r.last) for r in rooms
        )

    def add(self, request: Request) -> None:
        """After the scheduler has it."""
        if not request.bootstrap_room:
            return
        if request.bootstrap_room.number in self._by_number:
            self._abort(request.id, _error("another request is in this bootstrap_room"))
            return
        with self._changed:
            room = _Room(request, time.monotonic() + self._config.seconds)
            self._by_number[request.bootstrap_room.number] = self._by_id[request.id] = room
            self._changed.notify_all()

    def abort(self, ids: list[int]) -> None:
        """The scheduler no longer knows those that are computed."""
        for room in filter(None, map(self._by_id.get, ids)):
            self._end(room, "its caller left")

    def abort_frontend(self, frontend: int) -> None:
        self.abort(
            [number for number, room in self._by_id.items() if room.request.frontend == frontend]
        )

    def release(self, outputs: Outputs) -> Outputs:
        """Keeps back the last output of each room, and adds those whose room has closed."""
        for own in outputs.values():
            for output in [one for one in own if one.finish and one.id in self._by_id]:
                room = self._by_id[output.id]
                if output.finish in (FinishReason.STOP, FinishReason.LENGTH):
                    own.remove(output)
                    self._offer(room, output)
                else:
                    self._end(room, output.error or "its caller left")
                    self._close(room)
        now = time.monotonic()
        for room in list(self._by_id.values()):
            if not room.has_partner and room.fault is None and now > room.deadline:
                self._metrics.bootstrap_failures.inc()
                self._end(room, f"no decode worker came within {self._config.seconds:g} s")
            if room.fault is not None and not room.is_sending:
                self._close(room)
                if not (last := room.last):
                    self._abort(room.request.id, _error(room.fault))
                    continue
                if room.fault:
                    last.finish, last.error, last.is_partners = FinishReason.ERROR, room.fault, True
                outputs.setdefault(room.request.frontend, []).append(last)
        return outputs

    def _offer(self, room: _Room, last: Output) -> None:
        offloader, request = self._offloader, room.request
        offloader.save()
        key = PrefixKey(request.identity, request.prompt, request.media_hashes)
        digests = offloader.connector.block_hashes(key).up_to(request.prompt, len(request.prompt))
        with self._changed:
            room.entries, room.weights = (
                [*map(offloader.store.table.pin, digests)],
                offloader.weights_fingerprint(),
            )
            room.last = last
            self._changed.notify_all()

    def _end(self, room: _Room, fault: str) -> None:
        with self._changed:
            room.fault = fault if room.fault is None else room.fault
            self._changed.notify_all()

    def _close(self, room: _Room) -> None:
        assert room.request.bootstrap_room
        with self._changed:
            del self._by_id[room.request.id], self._by_number[room.request.bootstrap_room.number]
        self._offloader.store.table.unpin([*filter(None, room.entries)])

    def _accept(self, listener: socket.socket) -> None:
        while self._connections.acquire():
            try:
                threading.Thread(
                    target=self._serve, args=[listener.accept()[0]], daemon=True
                ).start()
            except (OSError, RuntimeError):  # Out of files or threads, for now.
                self._connections.release()
                time.sleep(0.1)

    def _serve(self, end: socket.socket) -> None:
        decoder, secret = msgspec.msgpack.Decoder(messages.ToPrefill), self._config.secret
        with end, ExitStack() as stack, suppress(OSError, msgspec.DecodeError):
            stack.callback(self._connections.release)
            set_socket_timeout(end, _GREETING_SECONDS)
            channel: Channel[messages.ToPrefill] = Channel(end, decoder, messages.MOST_BYTES)
            channel.send(messages.Challenge(nonce := secrets.token_bytes(16)))
            if isinstance(want := channel.receive(), messages.Want):
                proof = messages.proof(secret, "prefill", want.nonce)
                if not hmac.compare_digest(want.proof, messages.proof(secret, "decode", nonce)):
                    channel.send(messages.Refusal("its --disaggregation-secret is another"))
                elif offset := want.room % self._config.replicas - self._replica:
                    channel.send(messages.Redirect(proof, offset))
                elif refusal := self._hand_over(end, channel, want, proof):
                    channel.send(messages.Refusal(refusal))

    def _hand_over(
        self,
        end: socket.socket,
        channel: Channel[messages.ToPrefill],
        want: messages.Want,
        proof: bytes,
    ) -> str:
        """Returns the reason, if the partner must be refused."""
        deadline, room = time.monotonic() + self._config.seconds, None
        set_socket_timeout(end, self._config.seconds)
        while not (room and room.is_sending):
            with self._changed:
                if not room and (room := self._by_number.get(want.room)):
                    if room.has_partner or want.prompt != messages.prompt_digest(room.request):
                        return "it has another request in this bootstrap_room"
                    room.has_partner = True
                    if want.kv_format != self._offloader.kv_format:
                        self._end(
                            room,
                            _MISMATCH,
                        )
                if room and room.fault is not None:
                    return room.fault
                if room and room.last:
                    room.is_sending = True
                    continue
                self._changed.wait_for(
                    partial(self._has_news, want, room), min(1, self._config.seconds / 4)
                )
            if not room and time.monotonic() > deadline:
                return f"the request did not reach it within {self._config.seconds:g} s"
            if _has_closed(end):
                if room:
                    self._end(room, "the decode worker left")
                return ""
            channel.send(messages.Wait(bool(room)))
        fault = "the decode worker left during the transfer"
        try:
            fault = "" if self._send(end, channel, room, want, proof) else fault
        except (OSError, RefusedError):
            pass
        finally:
            self._metrics.transfer_failures.inc(bool(fault))
            self._end(room, fault)
            room.is_sending = False
        return ""

    def _has_news(self, want: messages.Want, room: _Room | None) -> bool:
        return bool(room.last or room.fault is not None) if room else want.room in self._by_number

    def _send(
        self,
        end: socket.socket,
        channel: Channel[messages.ToPrefill],
        room: _Room,
        want: messages.Want,
        proof: bytes,
    ) -> bool:
        assert room.last
        wanted = room.entries[max(want.first, 0) :][: want.count * (want.weights == room.weights)]
        entries = [*filter(None, takewhile(bool, wanted))]
        started, store = time.monotonic(), self._offloader.store
        channel.send(
            messages.Pages(proof, [e.group_mask for e in entries], room.last.cached_tokens)
        )
        for entry in entries:
            for part in store.read(entry):
                end.sendall(part)
        if is_done := isinstance(channel.receive(), messages.Done):
            self._metrics.observe_transfer(
                len(entries) * sum(store.sizes), time.monotonic() - started
            )
        return is_done


def _has_closed(end: socket.socket) -> bool:
    """A partner that waits has nothing to say."""
    poller = select.poll()
    poller.register(end, select.POLLIN)
    return bool(poller.poll(0))


def _error(message: str) -> PrerequisiteError:
    return PrerequisiteError(message, is_partners=True)
