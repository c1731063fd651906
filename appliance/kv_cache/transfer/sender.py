"""A prefill worker's connections from decode workers, each served by a thread."""

import select
import socket
import threading
import time
from contextlib import suppress
from functools import partial

import msgspec

from appliance.config.errors import StartError
from appliance.config.kv_sharing import KVTransferConfig
from appliance.kv_cache.offload.host_table import HostEntry
from appliance.kv_cache.offload.page_store import PageStore
from appliance.kv_cache.transfer import messages
from appliance.kv_cache.transfer.rooms import BootstrapRoom, BootstrapRooms
from appliance.protocol.channel import Channel, set_socket_timeout
from appliance.protocol.commands import RefusedError
from appliance.telemetry.metrics import KVTransferMetrics

_MAX_CONNECTIONS = 4096
_HANDSHAKE_SECONDS = 5
_ACCEPT_RETRY_SECONDS = 0.1
_FORMATS_DIFFER = "the workers' KV differs: give both the same model, dtypes, ranks and drafts"
_Channel = Channel[messages.ToPrefill]


class KVSender:
    """Listens for decode workers, and sends each the pages of its bootstrap room."""

    def __init__(
        self,
        config: KVTransferConfig,
        rooms: BootstrapRooms,
        *,
        replica: int,
        store: PageStore,
        kv_format: str,
        metrics: KVTransferMetrics,
    ) -> None:
        self._config = config
        self._rooms = rooms
        self._replica = replica
        self._store = store
        self._kv_format = kv_format
        self._metrics = metrics
        self._connection_slots = threading.Semaphore(_MAX_CONNECTIONS)

    def start(self) -> None:
        listener = _listen(self._config.host, self._config.port + self._replica)
        threading.Thread(target=self._accept_all, args=[listener], daemon=True).start()

    def _accept_all(self, listener: socket.socket) -> None:
        while True:
            self._connection_slots.acquire()
            try:
                sock, _ = listener.accept()
                threading.Thread(target=self._serve, args=[sock], daemon=True).start()
            except (OSError, RuntimeError):  # Out of files or threads, for now.
                self._connection_slots.release()
                time.sleep(_ACCEPT_RETRY_SECONDS)

    def _serve(self, sock: socket.socket) -> None:
        try:
            with sock, suppress(OSError, msgspec.DecodeError):
                set_socket_timeout(sock, _HANDSHAKE_SECONDS)
                decoder = msgspec.msgpack.Decoder(messages.ToPrefill)
                channel: _Channel = Channel(sock, decoder, messages.MAX_MESSAGE_BYTES)
                try:
                    self._converse(sock, channel)
                except RefusedError as error:
                    channel.send(messages.Refusal(str(error)))
        finally:
            self._connection_slots.release()

    def _converse(self, sock: socket.socket, channel: _Channel) -> None:
        """Serves one request. Raises `RefusedError` with what the decode worker is to be told."""
        config = self._config
        nonce = messages.new_nonce()
        channel.send(messages.Challenge(nonce))
        request = channel.receive()
        if not isinstance(request, messages.PageRequest):
            return
        if not messages.is_valid_proof(request.proof, config.secret, "decode", nonce):
            raise RefusedError(messages.SECRET_DIFFERS)

        proof = messages.prove(config.secret, "prefill", request.nonce)
        room_replica = request.bootstrap_room % config.num_replicas
        if room_replica != self._replica:
            channel.send(messages.Redirect(proof, port_offset=room_replica - self._replica))
            return
        set_socket_timeout(sock, config.timeout_seconds)
        if room := self._await_pages(sock, channel, request):
            self._transfer(sock, channel, room, request, proof)

    def _await_pages(
        self, sock: socket.socket, channel: _Channel, request: messages.PageRequest
    ) -> BootstrapRoom | None:
        """Waits for the room to open, and for its prompt to be computed. Marks it as sending.

        Returns None if the decode worker has left. Only the wait for the room has a deadline.
        """
        timeout_seconds = self._config.timeout_seconds
        deadline = time.monotonic() + timeout_seconds
        heartbeat_seconds = min(1, timeout_seconds / 4)  # Well within the decode worker's timeout.
        room = None
        while True:
            with self._rooms.changed:
                room = room or self._pair(request)
                if room and room.has_ended:
                    raise RefusedError(room.error or "")
                if room and room.last_output:
                    room.is_sending = True
                    return room
                has_news = partial(self._has_news, request, room)
                self._rooms.changed.wait_for(has_news, heartbeat_seconds)
            if not room and time.monotonic() > deadline:
                raise RefusedError(f"the request did not reach it within {timeout_seconds:g} s")
            if _has_disconnected(sock):
                if room:
                    self._rooms.end(room, "the decode worker left")
                return None
            channel.send(messages.Wait(has_request=room is not None))

    def _pair(self, request: messages.PageRequest) -> BootstrapRoom | None:
        """Claims the request's room, if that is open. The caller holds the rooms' lock."""
        room = self._rooms.by_number.get(request.bootstrap_room)
        if not room:
            return None
        if room.is_paired or request.prompt_hash != messages.prompt_hash(room.request):
            raise RefusedError("it has another request in this bootstrap_room")
        room.is_paired = True
        if request.kv_format != self._kv_format:
            self._rooms.end(room, _FORMATS_DIFFER)
        return room

    def _has_news(self, request: messages.PageRequest, room: BootstrapRoom | None) -> bool:
        if not room:
            return request.bootstrap_room in self._rooms.by_number
        return room.last_output is not None or room.has_ended

    def _transfer(
        self,
        sock: socket.socket,
        channel: _Channel,
        room: BootstrapRoom,
        request: messages.PageRequest,
        proof: bytes,
    ) -> None:
        """Sends the pages, and ends the room however that goes."""
        assert room.last_output
        error: str | None = "the decode worker left during the transfer"
        try:
            with suppress(OSError, RefusedError):  # No refusal may be sent among the pages' bytes.
                entries = _entries_to_send(room, request)
                started_at = time.monotonic()
                group_masks = [entry.group_mask for entry in entries]
                channel.send(messages.Pages(proof, group_masks, room.last_output.cached_tokens))
                for entry in entries:
                    for shard in self._store.read(entry):
                        sock.sendall(shard)
                if isinstance(channel.receive(), messages.Done):
                    num_bytes = len(entries) * self._store.page_bytes
                    self._metrics.observe_transfer(num_bytes, time.monotonic() - started_at)
                    error = None
        finally:
            self._metrics.transfer_failures.inc(1 if error else 0)
            self._rooms.end(room, error)
            room.is_sending = False  # Last: the loop may now remove the room, and unpin its pages.


def _entries_to_send(room: BootstrapRoom, request: messages.PageRequest) -> list[HostEntry]:
    """The requested pages, up to the first that is missing. Other weights' pages are of no use."""
    if request.weights_fingerprint != room.weights_fingerprint:
        return []
    entries = []
    for entry in room.entries[max(request.first_page, 0) :][: request.num_pages]:
        if not entry:
            break
        entries.append(entry)
    return entries


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError) as error:
        raise StartError(
            f"cannot listen on {host}:{port} ({error}): "
            "choose another --disaggregation-bootstrap-port"
        ) from None


def _has_disconnected(sock: socket.socket) -> bool:
    """Whether a waiting decode worker has left. It sends nothing, so any input means that."""
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))
