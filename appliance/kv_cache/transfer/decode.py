"""A decode worker's side: it fetches a prompt's pages into host memory, as if from a disk."""

import hmac
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import msgspec

from appliance.config.errors import first_line
from appliance.config.kv_sharing import KVTransferConfig
from appliance.kv_cache.offload.host_table import HostEntry
from appliance.kv_cache.offload.page_store import Arrival, PageStore
from appliance.kv_cache.transfer import messages
from appliance.protocol.channel import Channel, set_socket_timeout, split_address
from appliance.protocol.commands import RefusedError
from appliance.protocol.plan import PrerequisiteError
from appliance.protocol.request import Request
from appliance.telemetry.metrics import KVTransferMetrics

_AT_ONCE = 256
_CONNECT_SECONDS = 5


class KVReceiver:
    def __init__(
        self, config: KVTransferConfig, store: PageStore, kv_format: str, metrics: KVTransferMetrics
    ) -> None:
        self._config = config
        self._store = store
        self._kv_format = kv_format
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_AT_ONCE, "kv_transfer")
        self._open: dict[Arrival, bool] = {}  # Whether the prefill worker has the request.

    def queue_lengths(self) -> tuple[int, int]:
        """Requests whose partner has not come, and those that wait for their pages."""
        gathered = list(self._open.copy().values())
        return gathered.count(False), gathered.count(True)

    def fetch(self, request: Request, digests: list[bytes], present: int, weights: str) -> Arrival:
        """It dials even if it needs no page, since the other's reply waits for that."""
        assert request.bootstrap_room
        arrival = Arrival(self._store.table, request.identity, lambda: False)
        first = present + arrival.keep_run(digests[present:])
        want = messages.Want(
            b"",
            secrets.token_bytes(16),
            request.bootstrap_room.number,
            messages.prompt_digest(request),
            self._kv_format,
            weights,
            first,
            len(digests) - first,
        )
        self._open[arrival] = False
        self._threads.submit(
            self._collect, arrival, request.bootstrap_room.peer, want, digests[first:]
        )
        return arrival

    def _collect(
        self, arrival: Arrival, peer: str, want: messages.Want, digests: list[bytes]
    ) -> None:
        try:
            if peer not in self._config.peers:
                raise RefusedError("it is no --disaggregation-peer")
            host, port = split_address(peer)
            answer = self._dial(arrival, (host, port), want, digests)
            if isinstance(answer, messages.Redirect):
                answer = self._dial(arrival, (host, port + answer.offset), want, digests)
            if isinstance(answer, messages.Redirect):
                raise RefusedError("its replicas send us round")
            arrival.outcome.set_result(answer.cached_tokens)
        except Exception as error:  # Whatever the other sends must fail this request alone.
            if not arrival.closed.is_set():
                (
                    self._metrics.transfer_failures
                    if self._open[arrival]
                    else self._metrics.bootstrap_failures
                ).inc()
            message = f"no KV came from the prefill worker at {peer}: {first_line(error)[:200]}"
            arrival.outcome.set_exception(PrerequisiteError(message, is_partners=True))
        finally:
            del self._open[arrival]

    def _dial(
        self, arrival: Arrival, address: tuple[str, int], want: messages.Want, digests: list[bytes]
    ) -> messages.Redirect | messages.Pages:
        secret, decoder = self._config.secret, msgspec.msgpack.Decoder(messages.ToDecode)
        with socket.create_connection(address, min(_CONNECT_SECONDS, self._config.seconds)) as end:
            arrival.on_close = partial(_hang_up, end)
            set_socket_timeout(end, self._config.seconds)
            channel: Channel[messages.ToDecode] = Channel(end, decoder, messages.MOST_BYTES)
            deadline = time.monotonic() + self._config.seconds
            while not isinstance(answer := channel.receive(), messages.Redirect | messages.Pages):
                if answer is None or arrival.closed.is_set():
                    raise RefusedError("it left, or fell silent")
                if isinstance(answer, messages.Refusal):
                    raise RefusedError(answer.reason)
                if isinstance(answer, messages.Challenge):
                    proof = messages.proof(secret, "decode", answer.nonce)
                    channel.send(msgspec.structs.replace(want, proof=proof))
                elif answer.has_come:
                    self._open[arrival] = True
                elif time.monotonic() > deadline:
                    raise RefusedError(
                        f"the request did not reach it within {self._config.seconds:g} s"
                    )
            if not hmac.compare_digest(answer.proof, messages.proof(secret, "prefill", want.nonce)):
                raise RefusedError("its --disaggregation-secret is another")
            if isinstance(answer, messages.Pages):
                self._open[arrival] = True
                self._receive(arrival, end, digests, answer.group_masks)
                channel.send(messages.Done())
            return answer

    def _receive(
        self, arrival: Arrival, end: socket.socket, digests: list[bytes], group_masks: list[int]
    ) -> None:
        def read_into(buffer: memoryview) -> None:
            if end.recv_into(buffer, 0, socket.MSG_WAITALL) < len(buffer):
                raise RefusedError("it left, or fell silent, during the transfer")

        def fill(entry: HostEntry) -> bool:
            self._store.fill(entry, read_into)
            return True

        started, size, kept = time.monotonic(), sum(self._store.sizes), 0
        for digest, group_mask in zip(digests, group_masks, strict=False):
            if arrival.receive(digest, group_mask, fill):
                kept += 1
            else:
                read_into(memoryview(bytearray(size)))
        self._metrics.recomputed_pages.inc(len(digests) - kept)
        self._metrics.observe_transfer(len(group_masks) * size, time.monotonic() - started)


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
