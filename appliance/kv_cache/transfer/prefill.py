"""A prefill worker's side of KV transfer, as the engine's loop sees it."""

import time
from collections.abc import Callable

from appliance.config.kv_sharing import KVTransferConfig
from appliance.kv_cache.offload.offloader import KVOffloader
from appliance.kv_cache.radix_tree import PrefixKey
from appliance.kv_cache.transfer.rooms import BootstrapRoom, BootstrapRooms
from appliance.kv_cache.transfer.sender import KVSender
from appliance.protocol.output import FinishReason, Output
from appliance.protocol.plan import PrerequisiteError
from appliance.protocol.request import Request
from appliance.telemetry.metrics import KVTransferMetrics

_CALLER_LEFT = "its caller left"
OutputsByFrontend = dict[int, list[Output]]


class BootstrapServer:
    """Opens a bootstrap room for each request, and keeps its reply back until its KV has gone.

    A prompt is computed at once, whether its decode worker has come or not. All methods run on the
    engine's loop.
    """

    def __init__(
        self,
        config: KVTransferConfig,
        *,
        replica: int,
        offloader: KVOffloader,
        abort: Callable[[int, PrerequisiteError], None],
        metrics: KVTransferMetrics,
    ) -> None:
        """`abort` fails a request that the scheduler still has."""
        self._timeout_seconds = config.timeout_seconds
        self._offloader = offloader
        self._abort = abort
        self._metrics = metrics
        self._rooms = BootstrapRooms()
        sender = KVSender(
            config,
            self._rooms,
            replica=replica,
            store=offloader.store,
            kv_format=offloader.kv_format,
            metrics=metrics,
        )
        sender.start()

    @property
    def has_rooms(self) -> bool:
        return bool(self._rooms.by_request_id)

    def queue_lengths(self) -> tuple[int, int]:
        """The requests whose decode worker has not come, and those that await only the transfer."""
        rooms = self._rooms.by_request_id.values()
        num_unpaired = sum(1 for room in rooms if not room.is_paired)
        num_transferring = sum(1 for room in rooms if room.is_paired and room.last_output)
        return num_unpaired, num_transferring

    def add(self, request: Request) -> None:
        """Opens the request's room, if it names one. Call this once the scheduler has it."""
        if not request.bootstrap_room:
            return
        number = request.bootstrap_room.number
        if number in self._rooms.by_number:
            self._fail_request(request, "another request is in this bootstrap_room")
            return
        deadline = time.monotonic() + self._timeout_seconds
        self._rooms.add(BootstrapRoom(number=number, request=request, deadline=deadline))

    def abort(self, request_ids: list[int]) -> None:
        """Ends these requests' rooms. The scheduler no longer knows those that are computed."""
        for request_id in request_ids:
            if room := self._rooms.by_request_id.get(request_id):
                self._rooms.end(room, _CALLER_LEFT)

    def abort_frontend(self, frontend: int) -> None:
        requests = [room.request for room in self._rooms.by_request_id.values()]
        self.abort([request.id for request in requests if request.frontend == frontend])

    def filter_outputs(self, outputs: OutputsByFrontend) -> OutputsByFrontend:
        """Takes out the last output of each open room, and adds those of rooms that have ended."""
        for frontend_outputs in outputs.values():
            self._take_last_outputs(frontend_outputs)
        now = time.monotonic()
        for room in list(self._rooms.by_request_id.values()):
            if not room.is_paired and not room.has_ended and now > room.deadline:
                self._metrics.bootstrap_failures.inc()
                self._rooms.end(room, f"no decode worker came within {self._timeout_seconds:g} s")
            if room.has_ended and not room.is_sending:
                self._close(room)
                self._finish_request(room, outputs)
        return outputs

    def _take_last_outputs(self, outputs: list[Output]) -> None:
        rooms = self._rooms.by_request_id
        for output in [output for output in outputs if output.finish and output.id in rooms]:
            room = rooms[output.id]
            if output.finish in (FinishReason.STOP, FinishReason.LENGTH):
                outputs.remove(output)
                self._offer_pages(room, output)
            else:
                self._rooms.end(room, output.error or _CALLER_LEFT)
                self._close(room)

    def _offer_pages(self, room: BootstrapRoom, last_output: Output) -> None:
        """Pins a computed prompt's pages in host memory, and wakes the room's connection."""
        offloader = self._offloader
        request = room.request
        offloader.save()
        key = PrefixKey(request.identity, request.prompt, request.media_hashes)
        hashes = offloader.connector.block_hashes(key).up_to(request.prompt, len(request.prompt))
        with self._rooms.changed:
            room.entries = [offloader.store.table.pin(block_hash) for block_hash in hashes]
            room.weights_fingerprint = offloader.weights_fingerprint()
            room.last_output = last_output
            self._rooms.changed.notify_all()

    def _close(self, room: BootstrapRoom) -> None:
        self._rooms.remove(room)
        self._offloader.store.table.unpin([entry for entry in room.entries if entry])

    def _finish_request(self, room: BootstrapRoom, outputs: OutputsByFrontend) -> None:
        output = room.last_output
        if not output:  # A room that ends before its prompt is computed has failed.
            assert room.error
            self._fail_request(room.request, room.error)
            return
        if room.error:
            output.finish = FinishReason.ERROR
            output.error = room.error
            output.is_partners = True
        outputs.setdefault(room.request.frontend, []).append(output)

    def _fail_request(self, request: Request, reason: str) -> None:
        self._abort(request.id, PrerequisiteError(reason, is_partners=True))
