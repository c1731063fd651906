"""Refuses a call whose reply, or whose message to the engine, would be too large."""

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.job import Job, JobSpec
from appliance.protocol.request import Request
from appliance.web.errors import invalid


def check_sizes(asks: list[JobSpec], jobs: list[Job]) -> None:
    requests, first = [job.request for job in jobs], asks[0]
    echoed = sum(_echoed(r) for r, ask in zip(requests, asks, strict=True) if ask.echo)
    what = "prompt tokens and logprobs"
    _check(first.prompt.field, echoed, what, limits.MAX_ECHOED, "send fewer prompts at once")
    scored = sum(
        r.sampling.max_tokens * r.n * r.logprob_options.width for r in requests if r.logprob_options
    )
    _check(first.max_tokens.field, scored, "logprobs", limits.MAX_OUTPUT_LOGPROBS, "lower it")
    positions = sum(
        r.n * (len(r.prompt) + r.sampling.max_tokens if job.hidden == "all" else 1)
        for r, job in zip(requests, jobs, strict=True)
        if job.hidden != "none"
    )
    values, advice = positions * jobs[0].hidden_size, "ask for fewer tokens"
    _check("return_hidden_states", values, "numbers", limits.MAX_HIDDEN_VALUES, advice)
    routed = sum(
        r.n * (len(r.prompt) + r.sampling.max_tokens) for r in requests if r.returns_routed_experts
    )
    _check(
        "return_routed_experts",
        routed * jobs[0].experts_per_token,
        "numbers",
        limits.MAX_ROUTES,
        advice,
    )
    listed = sum(map(_listed_ids, requests))
    what, advice = "biases, stop ids and scored ids in all", "send fewer prompts at once"
    _check(first.prompt.field, listed, what, limits.MAX_CALL_LISTED_IDS, advice)
    if grammar := next((job.grammar for job in jobs if job.grammar), None):
        size = sum(len(r.constraint.tag) for r in requests if r.constraint)
        what, advice = "bytes of grammar in all", "send fewer prompts at once"
        _check(grammar.field, size, what, limits.MAX_CALL_GRAMMAR_BYTES, advice)


def _check(field: str, count: int, what: str, limit: int, advice: str) -> None:
    if count > limit:
        raise invalid(field, f"that makes {count:,} {what}, but the limit is {limit:,}: {advice}")


def _listed_ids(request: Request) -> int:
    scored = len(request.logprob_options.ids) if request.logprob_options else 0
    return len(request.sampling.logit_bias) + len(request.sampling.stop_ids) + scored


def _echoed(request: Request) -> int:
    logprob_options = request.logprob_options
    start, width = (
        (logprob_options.prompt_from, logprob_options.width) if logprob_options else (0, 0)
    )
    return (len(request.prompt) - (start or 0)) * request.n * (1 + width)
