"""The scheduler's time to plan and commit one step, with 256 sequences decoding."""

import random
from concurrent.futures import Future
from statistics import median
from time import perf_counter

from appliance.config.cache_groups import CachePool, FullAttentionSpec
from appliance.config.engine import SchedulerConfig
from appliance.config.model import AttentionSpec
from appliance.protocol.plan import StepResult
from appliance.protocol.request import Request, Sampling
from appliance.scheduler.scheduler import Scheduler

group = FullAttentionSpec(attention=AttentionSpec(1, 1, 1), layers=(0,))
config = SchedulerConfig(pools=(CachePool(group, 40_000),), num_slots=256, step_tokens=8192)
scheduler = Scheduler(
    config,
    fetch_adapter=lambda digest: Future(),
    fetch_grammar=lambda tag: Future(),
    clock=perf_counter,
)
for number in range(256):
    prompt = random.choices(range(32000), k=random.randint(900, 1100))
    scheduler.add(Request(number, prompt, Sampling(max_tokens=600)))
seconds = []
for _ in range(500):
    start = perf_counter()
    result = StepResult([1] * len(scheduler.plan().slots))
    scheduler.cache_prefills()
    scheduler.commit(result)
    scheduler.outputs.take()
    seconds.append(perf_counter() - start)
print(f"{1e6 * median(seconds[50:]):.0f} µs a step")  # The first steps are prefills.
