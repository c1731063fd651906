"""A decode worker's side of KV transfer. It fetches a prompt's pages into host memory."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from appliance.config.errors import first_line
from appliance.config.kv_sharing import KVTransferConfig
from appliance.kv_cache.offload.host_table import HostEntry
from appliance.kv_cache.offload.page_fetch import PageFetch
from appliance.kv_cache.offload.page_store import PageStore
from appliance.kv_cache.transfer import messages
from appliance.protocol.channel import Channel, set_socket_timeout, split_address
from appliance.protocol.commands import RefusedError
from appliance.protocol.plan import PrerequisiteError
from appliance.protocol.request import Request
from appliance.telemetry.metrics import KVTransferMetrics

_MAX_CONCURRENT_TRANSFERS = 256
_CONNECT_SECONDS = 5


class KVReceiver:
    """Fetches the KV of each request that names a bootstrap room, each in a thread."""

    def __init__(
        self, config: KVTransferConfig, store: PageStore, kv_format: str, metrics: KVTransferMetrics
    ) -> None:
        self._config = config
        self._store = store
        self._kv_format = kv_format
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS, "kv_transfer")
        self._transfers: set[_Transfer] = set()  # Each thread removes its own.

    def queue_lengths(self) -> tuple[int, int]:
        """The requests that the prefill worker does not have yet, and those that await pages."""
        states = [transfer.is_paired for transfer in self._transfers.copy()]
        num_paired = sum(1 for is_paired in states if is_paired)
        return len(states) - num_paired, num_paired

    def fetch(
        self,
        request: Request,
        block_hashes: list[bytes],
        num_on_device: int,
        weights_fingerprint: str,
    ) -> PageFetch:
        """Starts to fetch the pages that neither the device nor host memory has.

        It connects even if it needs none, since the prefill worker's reply waits for that.
        """
        room = request.bootstrap_room
        assert room
        transfer = _Transfer(self._config, self._store, self._metrics, request)
        first_page = num_on_device + transfer.fetch.pin_present(block_hashes[num_on_device:])
        page_request = messages.PageRequest(
            proof=b"",  # It depends on each connection's challenge.
            nonce=messages.new_nonce(),
            bootstrap_room=room.number,
            prompt_hash=messages.prompt_hash(request),
            kv_format=self._kv_format,
            weights_fingerprint=weights_fingerprint,
            first_page=first_page,
            num_pages=len(block_hashes) - first_page,
        )
        self._transfers.add(transfer)
        self._threads.submit(
            self._run, transfer, room.peer, page_request, block_hashes[first_page:]
        )
        return transfer.fetch

    def _run(
        self,
        transfer: "_Transfer",
        peer: str,
        page_request: messages.PageRequest,
        block_hashes: list[bytes],
    ) -> None:
        try:
            transfer.fetch.finish(transfer.run(peer, page_request, block_hashes))
        except Exception as error:  # Whatever the peer sends must fail this request alone.
            if not transfer.fetch.is_closed:
                self._count_failure(transfer)
            message = f"no KV came from the prefill worker at {peer}: {first_line(error)[:200]}"
            transfer.fetch.fail(PrerequisiteError(message, is_partners=True))
        finally:
            self._transfers.remove(transfer)

    def _count_failure(self, transfer: "_Transfer") -> None:
        if transfer.is_paired:
            self._metrics.transfer_failures.inc()
        else:
            self._metrics.bootstrap_failures.inc()


class _Transfer:
    """One request's conversation with its prefill worker."""

    def __init__(
        self,
        config: KVTransferConfig,
        store: PageStore,
        metrics: KVTransferMetrics,
        request: Request,
    ) -> None:
        self.fetch = PageFetch(store.table, request.identity, on_close=self._disconnect)
        self.is_paired = False  # The prefill worker has its half of the request.
        self._config = config
        self._store = store
        self._metrics = metrics
        self._socket: socket.socket | None = None

    def run(self, peer: str, page_request: messages.PageRequest, block_hashes: list[bytes]) -> int:
        """Receives the pages. Returns the number of tokens that the prefill worker found cached."""
        if peer not in self._config.peers:  # A request must not make this worker connect anywhere.
            raise RefusedError("it is no --disaggregation-peer")
        host, port = split_address(peer)
        answer = self._converse((host, port), page_request, block_hashes)
        if isinstance(answer, messages.Redirect):
            answer = self._converse((host, port + answer.port_offset), page_request, block_hashes)
        if isinstance(answer, messages.Redirect):
            raise RefusedError("its replicas redirect to one another")
        return answer.num_cached_tokens

    def _converse(
        self,
        address: tuple[str, int],
        page_request: messages.PageRequest,
        block_hashes: list[bytes],
    ) -> messages.Redirect | messages.Pages:
        config = self._config
        connect_seconds = min(_CONNECT_SECONDS, config.timeout_seconds)
        with socket.create_connection(address, connect_seconds) as sock:
            self._socket = sock
            set_socket_timeout(sock, config.timeout_seconds)
            decoder = msgspec.msgpack.Decoder(messages.ToDecode)
            channel: Channel[messages.ToDecode] = Channel(sock, decoder, messages.MAX_MESSAGE_BYTES)
            answer = self._await_answer(channel, page_request)
            if not messages.is_valid_proof(
                answer.proof, config.secret, "prefill", page_request.nonce
            ):
                raise RefusedError(messages.SECRET_DIFFERS)
            if isinstance(answer, messages.Pages):
                self.is_paired = True
                self._receive_pages(sock, block_hashes, answer.group_masks)
                channel.send(messages.Done())
            return answer

    def _await_answer(
        self, channel: Channel[messages.ToDecode], page_request: messages.PageRequest
    ) -> messages.Redirect | messages.Pages:
        """Answers the challenge, and waits. Once paired, a prefill may take any time."""
        timeout_seconds = self._config.timeout_seconds
        deadline = time.monotonic() + timeout_seconds
        while True:
            message = channel.receive()
            if isinstance(message, messages.Redirect | messages.Pages):
                return message
            if message is None or self.fetch.is_closed:
                raise RefusedError("it left, or fell silent")
            if isinstance(message, messages.Refusal):
                raise RefusedError(message.reason)
            if isinstance(message, messages.Challenge):
                proof = messages.prove(self._config.secret, "decode", message.nonce)
                channel.send(msgspec.structs.replace(page_request, proof=proof))
            elif message.has_request:
                self.is_paired = True
            elif time.monotonic() > deadline:
                raise RefusedError(f"the request did not reach it within {timeout_seconds:g} s")

    def _receive_pages(
        self, sock: socket.socket, block_hashes: list[bytes], group_masks: list[int]
    ) -> None:
        def read_into(buffer: memoryview) -> None:
            if sock.recv_into(buffer, 0, socket.MSG_WAITALL) < len(buffer):
                raise RefusedError("it left, or fell silent, during the transfer")

        def fill(entry: HostEntry) -> bool:
            self._store.fill(entry, read_into)
            return True

        started_at = time.monotonic()
        page_bytes = self._store.page_bytes
        num_kept = 0
        for block_hash, group_mask in zip(block_hashes, group_masks, strict=False):
            if self.fetch.add_page(block_hash, group_mask, fill):
                num_kept += 1
            else:  # Host memory is all pinned, but the page's bytes come in any case.
                read_into(memoryview(bytearray(page_bytes)))
        self._metrics.recomputed_pages.inc(len(block_hashes) - num_kept)
        self._metrics.observe_transfer(len(group_masks) * page_bytes, time.monotonic() - started_at)

    def _disconnect(self) -> None:
        """Runs on the engine's loop, and wakes this transfer's thread if that is receiving."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
