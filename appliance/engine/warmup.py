"""Runs each kind of step once, so that no user's request waits for a compiler or an allocator."""

import logging

from msgspec.structs import replace

from appliance.engine.loop import Engine
from appliance.protocol.request import Identity, LogprobOptions, Request, Sampling
from appliance.scheduler.prefixes import LEAST_SAVING
from appliance.telemetry.progress import progress

log = logging.getLogger(__name__)
_SHARED = 1024
_ADAPTED_LENGTHS = 8, 64, 96, 128, 640  # Each has matrix kernels of its own.
_GROUPS = 1, 1, 2, 4, 8, 16, 32, 64, 128, 1  # A prompt comes beside each power of two of rows.
_STEPS_TO_DECODE = 4  # From a request's arrival until all its sequences do.


def warm_up(engine: Engine, generates: bool) -> None:
    """The engine's scheduler must find an adapter under any digest."""
    info = engine.info
    on_gpu = info.device == "cuda"
    if on_gpu:
        log.info("Warming up; a first start compiles attention, which takes a few minutes")
    plain = Sampling(max_tokens=3)
    shaped = replace(
        plain, min_tokens=2, stop_ids=frozenset([0]), temperature=1.0, top_p=0.5,
        repetition_penalty=1.1, logit_bias={0: 1.0},
    )  # fmt: skip
    room = max(info.max_request_tokens - plain.max_tokens, 0)
    longest = min(info.chunked_prefill_size if on_gpu else 8, room)
    lengths = {min(length, longest) for length in _ADAPTED_LENGTHS if info.adapter_slots}
    requests = [
        Request(0, [0] * length, plain, n=2, identity=Identity(adapter=str(length)))
        for length in sorted(lengths)
    ]
    requests += [
        Request(0, [0] * longest, plain),
        Request(
            0, [1] * min(8, room), shaped, n=2, logprob_options=LogprobOptions(top=2, prompt_from=0)
        ),
    ]
    if not generates:
        requests = [Request(0, [0] * longest, Sampling(max_tokens=0), hidden_from=0)]
    for request in progress(requests if room else [], "Warming up"):
        engine.scheduler.add(request)
        _finish(engine)
    if on_gpu and generates:
        _pile_up(engine, [(8, rows) for rows in _GROUPS])
        _pile_up(engine, [(_SHARED + 1, LEAST_SAVING // _SHARED + 1), (8, 1)])


def _pile_up(engine: Engine, groups: list[tuple[int, int]]) -> None:
    """A group is a prompt's length and its sequences. It comes while the earlier ones decode."""
    sequences = 0
    engine.scheduler.flush(None)
    for token, (length, rows) in enumerate(groups):
        if (room := engine.info.max_request_tokens - length) > 0:
            engine.scheduler.add(Request(sequences, [token] * length, Sampling(room), n=rows))
            sequences += rows
            for _ in range(_STEPS_TO_DECODE):
                engine.step()
    engine.scheduler.abort_all(range(sequences))
    _finish(engine)


def _finish(engine: Engine) -> None:
    while not engine.scheduler.idle:
        engine.step()
