"""Refuses a call whose reply, or whose message to the engine, would be too large."""

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.job import Job, JobSpec
from appliance.protocol.request import LogprobOptions, Request
from appliance.web.errors import invalid

_FEWER_PROMPTS = "send fewer prompts at once"
_FEWER_TOKENS = "ask for fewer tokens"


def check_sizes(specs: list[JobSpec], jobs: list[Job]) -> None:
    """Raises 400 if a call's jobs together pass a limit that each may keep alone."""
    _check_reply_size(specs, jobs)
    requests = [job.request for job in jobs]
    num_ids = sum(map(_num_listed_ids, requests))
    what = "biases and other listed token ids in all"
    _check(specs[0].prompt.field, num_ids, what, limits.MAX_CALL_LISTED_IDS, _FEWER_PROMPTS)
    if grammar := next((job.grammar for job in jobs if job.grammar), None):
        num_bytes = sum(len(request.constraint.tag) for request in requests if request.constraint)
        what = "bytes of grammar in all"
        _check(grammar.field, num_bytes, what, limits.MAX_CALL_GRAMMAR_BYTES, _FEWER_PROMPTS)


def _check_reply_size(specs: list[JobSpec], jobs: list[Job]) -> None:
    num_echoed = num_logprobs = num_hidden = num_experts = 0
    for spec, job in zip(specs, jobs, strict=True):
        request = job.request
        max_length = len(request.prompt) + request.sampling.max_tokens
        if spec.echo or (request.logprob_options and request.logprob_options.with_ranks):
            num_echoed += _num_echoed_values(request)
        if request.logprob_options:
            num_logprobs += request.n * request.sampling.max_tokens * request.logprob_options.width
        if job.hidden != "none":
            num_positions = max_length if job.hidden == "all" else 1
            num_hidden += request.n * num_positions * job.hidden_size
        if request.returns_routed_experts:
            num_experts += request.n * max_length * job.experts_per_token
    first = specs[0]
    what = "prompt tokens and logprobs"
    _check(first.prompt.field, num_echoed, what, limits.MAX_ECHOED, _FEWER_PROMPTS)
    _check(first.max_tokens.field, num_logprobs, "logprobs", limits.MAX_OUTPUT_LOGPROBS, "lower it")
    _check("return_hidden_states", num_hidden, "numbers", limits.MAX_HIDDEN_VALUES, _FEWER_TOKENS)
    _check(
        "return_routed_experts", num_experts, "numbers", limits.MAX_ROUTED_EXPERTS, _FEWER_TOKENS
    )


def _check(field: str, count: int, what: str, limit: int, advice: str) -> None:
    if count > limit:
        raise invalid(field, f"that makes {count:,} {what}, but the limit is {limit:,}: {advice}")


def _num_listed_ids(request: Request) -> int:
    num_logprob_ids = len(request.logprob_options.ids) if request.logprob_options else 0
    sampling = request.sampling
    listed = (
        sampling.logit_bias,
        sampling.stop_ids,
        sampling.allowed_ids,
        *sampling.banned_sequences,
    )
    return sum(map(len, listed)) + num_logprob_ids


def _num_echoed_values(request: Request) -> int:
    options = request.logprob_options or LogprobOptions()
    num_positions = len(request.prompt) - (options.prompt_from or 0)
    return num_positions * request.n * (1 + options.width)
