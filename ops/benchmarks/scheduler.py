"""The scheduler's time to plan and commit one step, with 256 sequences decoding."""

import random
from concurrent.futures import Future
from statistics import median
from time import perf_counter

from appliance.config.engine import SchedulerConfig
from appliance.protocol.plan import StepResult
from appliance.protocol.request import Request, Sampling
from appliance.scheduler.scheduler import Scheduler

config = SchedulerConfig(pages=40_000, slots=256, step_tokens=8192)
scheduler = Scheduler(config, lambda digest: Future(), lambda tag: Future())
for number in range(256):
    prompt = random.choices(range(32000), k=random.randint(900, 1100))
    scheduler.add(Request(number, prompt, Sampling(max_tokens=600)))
seconds = []
for _ in range(500):
    start = perf_counter()
    result = StepResult([1] * len(scheduler.plan().slots))
    scheduler.publish()
    scheduler.commit(result)
    scheduler.take_outputs()
    seconds.append(perf_counter() - start)
print(f"{1e6 * median(seconds[50:]):.0f} µs a step")  # The first steps are prefills.
