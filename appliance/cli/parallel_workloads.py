"""The requests of `appliance check-parallel`, and how far two servers differ on them."""

import random
from statistics import fmean
from typing import NamedTuple

from appliance.runtime import Runtime

_MAX_PROMPT_TOKENS = 1100  # Enough for a large prefill, and for 16 samples to share a prefix.
_SUBJECTS = "The baker", "A sailor", "My aunt", "The old judge", "Our neighbour", "A young nurse"
_VERBS = "found", "painted", "sold", "carried", "repaired", "forgot", "borrowed", "described"
_OBJECTS = "a red boat", "the map", "two chairs", "a heavy clock", "the letters", "some bread"
_ENDINGS = "at dawn", "near the river", "last winter", "for a friend", "in the rain", "once more"
# Tokens come from the whole distribution, so that they lie in every rank's part of the vocabulary.
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "ignore_eos": True}


class Workload(NamedTuple):
    """Requests that lead to one kind of step."""

    batches: list[list[int]]  # The lengths of the prompts that are sent together.
    samples_per_prompt: int = 1
    output_tokens: int = 32


class Sample(NamedTuple):
    """What a server generated for a prompt."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


_WORKLOADS = {
    "one stream": Workload([[20], [50]]),
    "a batch": Workload([list(range(5, 200, 15))]),
    "a long prompt": Workload([[_MAX_PROMPT_TOKENS]]),
    # The graphs of these two are captured while the server serves.
    "a shared prefix": Workload([[_MAX_PROMPT_TOKENS]], samples_per_prompt=16),
    "a recurring prefill": Workload([[40]] * 16, output_tokens=4),
}


def generate_samples(server: Runtime, max_request_tokens: int) -> dict[str, list[Sample]]:
    """Runs each workload, and returns the samples by its name."""
    tokenizer = server.get_tokenizer()
    rng = random.Random(0)

    def new_prompt(length: int) -> list[int]:
        parts = _SUBJECTS, _VERBS, _OBJECTS, _ENDINGS
        sentences = [" ".join(map(rng.choice, parts)) + "." for _ in range(length // 4 + 1)]
        tokens: list[int] = tokenizer.encode(" ".join(sentences), verbose=False)
        return tokens[:length]

    by_workload: dict[str, list[Sample]] = {name: [] for name in _WORKLOADS}
    for name, (batches, samples_per_prompt, output_tokens) in _WORKLOADS.items():
        num_outputs = min(output_tokens, max_request_tokens // 2)
        max_length = max_request_tokens - num_outputs
        params = _SAMPLING | {"max_new_tokens": num_outputs, "n": samples_per_prompt}
        for lengths in batches:
            prompts = [new_prompt(min(length, max_length)) for length in lengths]
            seeded = params | {"sampling_seed": rng.getrandbits(30)}
            replies = server.generate(prompts, seeded, return_logprob=True).samples
            for index, reply in enumerate(replies):
                logprobs = [entry[0] for entry in reply.meta_info["output_token_logprobs"]]
                prompt = prompts[index // samples_per_prompt]
                by_workload[name].append(Sample(prompt, reply.output_ids, logprobs))
    return by_workload


def mean_difference(reference: Runtime, samples: list[Sample]) -> float:
    """The mean distance from the samples' logprobs to those that `reference` gives their tokens.

    The reference generates nothing, since rounding would soon lead it to other tokens.
    """
    differences = []
    for prompt, tokens, logprobs in samples:
        reply = reference.generate(
            prompt + tokens,
            {"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=len(prompt) - 1,
        )
        entries = reply.meta_info["input_token_logprobs"][-len(tokens) :]
        differences += [abs(ours - entry[0]) for ours, entry in zip(logprobs, entries, strict=True)]
    return fmean(differences)
