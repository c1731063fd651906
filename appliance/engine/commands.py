"""The control commands that the engine's loop applies itself, between two steps."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from appliance.engine.engine import Engine
from appliance.protocol.commands import (
    Ack,
    Action,
    AdapterResidency,
    Command,
    CompileGrammar,
    FlushCache,
    LocateAdapters,
    PinAdapters,
    RecordExperts,
    RefusalKind,
    RefusedError,
    SetLogLevel,
    StartProfile,
    StopProfile,
)
from appliance.protocol.plan import PAGE_SIZE, Grammar, PrerequisiteError
from appliance.telemetry.logs import set_log_level

Reply = Callable[[Ack], object]


class _Compiling(NamedTuple):
    """A command that waits for its grammar."""

    command_id: int
    reply: Reply
    grammar: Future[Grammar]


class _Flushing(NamedTuple):
    """A flush that waits for the disk."""

    command_id: int
    reply: Reply
    num_tokens: int  # Flushed from the device and from host memory.
    disk_pages: Future[int]


class LoopCommands:
    """Applies quick commands at once, and acknowledges slow ones when their threads are done."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._compiling: list[_Compiling] = []
        self._flushing: deque[_Flushing] = deque()

    @property
    def has_pending(self) -> bool:
        return bool(self._compiling or self._flushing)

    def num_compiling(self) -> int:
        return len(self._compiling)

    def start(self, command: Command, reply: Reply) -> None:
        action = command.action
        try:
            if isinstance(action, CompileGrammar):
                grammar = self._engine.grammars.fetch(action.tag)
                self._compiling.append(_Compiling(command.id, reply, grammar))
            elif isinstance(action, FlushCache):
                self._flush(command.id, action, reply)
            else:
                reply(Ack(command.id, self._apply(action)))
        except RefusedError as error:
            reply(Ack(command.id, refusal=(str(error), error.kind)))

    def acknowledge_finished(self) -> None:
        for compiling in [each for each in self._compiling if each.grammar.done()]:
            self._compiling.remove(compiling)
            compiling.reply(_grammar_ack(compiling))
        while self._flushing and self._flushing[0].disk_pages.done():
            flushing = self._flushing.popleft()
            flushing.reply(_flush_ack(flushing))

    def _apply(self, action: Action) -> object:
        engine = self._engine
        match action:
            case RecordExperts(step):
                if not engine.expert_balancer:
                    raise RefusedError("start with --expert-distribution-recorder-mode stat")
                return engine.expert_balancer.record(step)
            case PinAdapters(digests):
                engine.scheduler.adapters.pin(digests)
            case LocateAdapters():
                on_device = list(engine.scheduler.adapters)
                wanted = list(engine.scheduler.wanted_adapters())
                return AdapterResidency(on_device, engine.adapter_store.digests, wanted)
            case StartProfile():
                engine.profiler.start(action)
            case StopProfile(folder):
                engine.profiler.stop(folder)
            case SetLogLevel(level):
                set_log_level(level)
                engine.workers.send(action)
        return None

    def _flush(self, command_id: int, flush: FlushCache, reply: Reply) -> None:
        offloader = self._engine.offloader
        named_tiers = flush.tiers or ()
        if "host" in named_tiers and not offloader:
            raise RefusedError("there is no host tier: start with --enable-hierarchical-cache")
        if "disk" in named_tiers and not (offloader and offloader.disk):
            raise RefusedError("there is no disk tier: start with --hicache-storage-backend file")
        host_pages, disk_pages = offloader.flush(flush) if offloader else (0, None)
        num_tokens = host_pages * PAGE_SIZE
        if flush.reaches("device"):
            num_tokens += self._engine.scheduler.flush(flush.tenant, flush.adapters)
        if disk_pages:
            self._flushing.append(_Flushing(command_id, reply, num_tokens, disk_pages))
        else:
            reply(Ack(command_id, num_tokens))


def _grammar_ack(compiling: _Compiling) -> Ack:
    error = compiling.grammar.exception()
    if not error:
        return Ack(compiling.command_id)
    is_refusal = isinstance(error, PrerequisiteError) and error.is_refusal
    kind: RefusalKind = "bad" if is_refusal else "late"
    return Ack(compiling.command_id, refusal=(str(error), kind))


def _flush_ack(flushing: _Flushing) -> Ack:
    if error := flushing.disk_pages.exception():
        return Ack(flushing.command_id, refusal=(f"cannot clear the disk: {error}", "bad"))
    return Ack(flushing.command_id, flushing.num_tokens + flushing.disk_pages.result() * PAGE_SIZE)
