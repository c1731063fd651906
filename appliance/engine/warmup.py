"""Runs each kind of step once, so that no user's request waits for a compiler or an allocator."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from appliance.engine.loop import EngineLoop
from appliance.engine.random_prompts import RandomPrompts
from appliance.engine.step_size import StepSize
from appliance.kernels.device_profile import DeviceProfile
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import PREFIX_UNIT, cdiv
from appliance.protocol.request import Identity, LogprobOptions, Request, Sampling
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.progress import progress

log = logging.getLogger(__name__)
_SHORT_PROMPT = 8
_SHARED_PREFIX = 1024
_NUM_OUTPUT_TOKENS = 3
_LORA_LENGTHS = 8, 64, 96, 128, 640  # Each has GEMM kernels of its own.
_LORA_DECODES = 4, 16, 32, 40  # Likewise.
_BATCH_GROWTH = 1, 1, 2, 4, 8, 16, 32, 64, 128, 1  # A prefill comes beside each power of two.
_STEPS_TO_DECODE = 4  # From a request's arrival until all its sequences decode.


class _Arrival(NamedTuple):
    """A request that comes while the earlier ones decode."""

    prompt_length: int
    num_sequences: int


def warm_up(
    loop: EngineLoop,
    scheduler: Scheduler,
    profile: DeviceProfile,
    info: EngineInfo,
    *,
    generates: bool,
) -> None:
    """The scheduler must find an adapter under any digest."""
    on_gpu = info.device == "cuda"
    if on_gpu:
        log.info("Warming up; a first start compiles kernels, which may take a few minutes")
    for request in progress(_lone_requests(info, generates=generates), "Warming up"):
        scheduler.add(request)
        _run_until_idle(loop, scheduler)
    if not (on_gpu and generates):
        return
    _run_mixed_steps(loop, scheduler, info, [_Arrival(_SHORT_PROMPT, n) for n in _BATCH_GROWTH])
    warm_up_shared_prefixes(loop, scheduler, info, profile.shared_prefix_min_saved_tokens)


def warm_up_shared_prefixes(
    loop: EngineLoop, scheduler: Scheduler, info: EngineInfo, min_saved_tokens: int
) -> None:
    """Runs enough sequences for their prefix to be read once, where attention can do that."""
    num_sharing = min_saved_tokens // _SHARED_PREFIX + 1
    # A hybrid model shares a prompt only up to its last snapshot, which lies before its end.
    arrivals = [_Arrival(_SHARED_PREFIX + PREFIX_UNIT, num_sharing), _Arrival(_SHORT_PROMPT, 1)]
    _run_mixed_steps(loop, scheduler, info, arrivals)


def warm_up_long_contexts(
    loop: EngineLoop, scheduler: Scheduler, info: EngineInfo, num_keys: int
) -> None:
    """Runs a short chunk after `num_keys`, alone and beside a decode. Steps must be that long."""
    _run_mixed_steps(loop, scheduler, info, [_Arrival(num_keys + _SHORT_PROMPT, 1)] * 2)


def warm_up_sizes(
    loop: EngineLoop,
    scheduler: Scheduler,
    prompts: RandomPrompts,
    step: StepSize,
    *,
    with_adapter: bool,
) -> None:
    """Runs steps of all sizes that have kernels of their own. They may exceed `step.tokens`.

    GEMMs change their tiles at powers of two, and Triton compiles apart for multiples of 16. So
    each range runs at both ends. That covers the last layer's trimmed rows too.
    """
    # Prompts keep half of a step however many sequences decode.
    largest = max(step.tokens, step.max_rows + cdiv(step.tokens, 2))
    powers = [1 << power for power in range(largest.bit_length() + 1)]
    upper_ends = sorted({min(size, largest) for size in powers})
    sizes = sorted({*upper_ends, *(size + 1 for size in powers if size < largest)})
    batches = [prompts.for_step(size) for size in sizes]
    # CUDA graphs pad decodes to other sizes than prompts.
    batches += [prompts.for_step(size, size) for size in sizes if size <= step.slots]
    if with_adapter:
        batches += [prompts.for_step(size, adapter="sizes") for size in upper_ends]
    for requests in progress(batches, "Warming up each size of step"):
        scheduler.flush()
        for request in requests:
            scheduler.add(request)
        _run_until_idle(loop, scheduler)


def _lone_requests(info: EngineInfo, *, generates: bool) -> list[Request]:
    """Requests with adapters, with the longest prefill, and with every sampling option."""
    max_prompt = info.max_request_tokens - _NUM_OUTPUT_TOKENS
    if max_prompt <= 0:
        return []
    longest = min(info.chunked_prefill_size if info.device == "cuda" else _SHORT_PROMPT, max_prompt)
    if not generates:
        return [Request(0, [0] * longest, Sampling(max_tokens=0), hidden_from=0)]
    greedy = Sampling(max_tokens=_NUM_OUTPUT_TOKENS)
    lora_lengths = {min(length, longest) for length in _LORA_LENGTHS if info.adapter_slots}
    requests = [
        Request(0, [0] * length, greedy, n=2, identity=Identity(adapter=str(length)))
        for length in sorted(lora_lengths)
    ]
    if info.adapter_slots and info.device == "cuda":
        requests += [
            Request(0, [0], greedy, n=num_rows, identity=Identity(adapter="decodes"))
            for num_rows in sorted({min(n, info.max_running_requests) for n in _LORA_DECODES})
        ]
    requests.append(Request(0, [0] * longest, greedy))
    all_options = replace(
        greedy,
        min_tokens=2,
        stop_ids=frozenset([0]),
        temperature=1.0,
        top_p=0.5,
        repetition_penalty=1.1,
        logit_bias={0: 1.0},
    )
    prompt = [1] * min(_SHORT_PROMPT, max_prompt)
    logprobs = LogprobOptions(top=2, prompt_from=0)
    requests.append(Request(0, prompt, all_options, n=2, logprob_options=logprobs))
    return requests


def _run_mixed_steps(
    loop: EngineLoop, scheduler: Scheduler, info: EngineInfo, arrivals: list[_Arrival]
) -> None:
    num_sequences = 0
    scheduler.flush()
    for token, arrival in enumerate(arrivals):
        max_tokens = info.max_request_tokens - arrival.prompt_length
        if max_tokens <= 0:
            continue
        prompt = [token] * arrival.prompt_length
        scheduler.add(Request(num_sequences, prompt, Sampling(max_tokens), n=arrival.num_sequences))
        num_sequences += arrival.num_sequences
        for _ in range(_STEPS_TO_DECODE):
            loop.step()
    scheduler.abort(range(num_sequences))
    _run_until_idle(loop, scheduler)


def _run_until_idle(loop: EngineLoop, scheduler: Scheduler) -> None:
    while not scheduler.is_idle:
        loop.step()
