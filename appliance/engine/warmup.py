"""Runs each kind of step once, so that no user's request waits for a compiler or an allocator."""

import logging

from msgspec.structs import replace

from appliance.engine.loop import Engine
from appliance.protocol.request import Identity, Request, Sampling, Scoring
from appliance.scheduler.prefixes import LEAST_SAVING
from appliance.telemetry.progress import progress

log = logging.getLogger(__name__)
_SHARED = 1024
_ADAPTED_LENGTHS = 8, 64, 96, 128, 640  # Each has matrix kernels of its own.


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
        Request(1, [1] * min(8, room), shaped, n=2, scoring=Scoring(top=2, prompt_from=0)),
    ]
    if on_gpu and room > _SHARED:  # Their prefix is attended to once.
        rows = LEAST_SAVING // _SHARED + 2  # The first has ended when the others decode.
        requests.append(Request(3, [2] * (_SHARED + 1), plain, n=rows))
    if not generates:
        requests = [Request(0, [0] * longest, Sampling(max_tokens=0), hidden_from=0)]
    for request in progress(requests if room else [], "Warming up"):
        engine.scheduler.add(request)
        while not engine.scheduler.idle:
            engine.step()
    if on_gpu and generates and room >= 16:  # Prompts beside few rows, and beside many.
        for first, rows in (100, 1), (200, 8), (300, 16), (400, 64):
            engine.scheduler.add(Request(first, [3] * 8, replace(plain, max_tokens=8), n=rows))
            for _ in range(6):
                engine.step()
            engine.scheduler.add(Request(first + rows, [first // 100 + 3] * 8, plain))
            while not engine.scheduler.idle:
                engine.step()
