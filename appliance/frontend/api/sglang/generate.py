"""/generate, and the preparation of its call for HTTP and for gRPC."""

from itertools import chain

from fastapi import Request, Response
from msgspec.structs import replace

from appliance.access.keys import Scope
from appliance.frontend.api.sglang.batch_fields import is_batch, request_ids
from appliance.frontend.api.sglang.generate_renderer import GenerateRenderer
from appliance.frontend.api.sglang.request import GenerateRequest
from appliance.frontend.context import Frontend, NamedFrontend
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.inputs.job import Job, truncation_headers
from appliance.frontend.inputs.thread_pools import ID_BYTES_PER_COST
from appliance.frontend.outputs.renderer import Renderer
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import ApiError
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.post("/generate", openapi_extra=needs(Scope.INFERENCE))
@router.put("/generate", openapi_extra=needs(Scope.INFERENCE))
async def generate(body: GenerateRequest, request: Request, frontend: NamedFrontend) -> Response:
    call, renderer = await prepare(body, request, frontend)
    return GenerationResponse(frontend.service, call, renderer)


async def prepare(
    body: GenerateRequest, request: Request, frontend: Frontend
) -> tuple[ApiCall, Renderer]:
    """The call for an HTTP body, and the renderer of its reply."""
    call = await prepare_call(body, len(await request.body()), request, frontend)
    wants_text = body.return_text_in_logprobs
    renderer = GenerateRenderer(
        frontend.config.requests,
        ids=[names[-1] for names in call.choice_names],
        is_list=is_batch(body.prompt_field) or body.sampling_params[0].n > 1,
        vocabulary=frontend.prompts.encoder("text").vocabulary if wants_text else None,
    )
    return call, renderer


async def prepare_call(
    body: GenerateRequest,
    body_bytes: int,
    request: Request,
    frontend: Frontend,
    is_grpc: bool = False,
) -> ApiCall:
    """Loads a request's media, tokenizes and checks it, and returns the call."""
    caller = caller_of(request)
    exchange = exchange_of(request.scope)
    model = body.model
    frontend.models.check_known(caller, model)
    if not _is_served(model, request, frontend):  # Gateways put a name of their own there.
        exchange.ignored.add("model")
        model = ""
    by_path = {path: frontend.models.choose(caller, model, path) for path in {*body.lora_path}}
    models = [by_path[path] for path in body.lora_path]
    turn = await frontend.sessions.next_turn(caller.tenant, body.session_params)
    max_length = frontend.service.info.max_request_tokens
    inputs_by_prompt = body.media_inputs()
    loaded = iter(
        await frontend.media.load(caller.tenant, [*chain.from_iterable(inputs_by_prompt)])
    )
    media = [[next(loaded) for _ in inputs] for inputs in inputs_by_prompt]

    def build_jobs() -> list[Job]:
        specs = body.job_specs(frontend.prompts, models, turn, media)
        return frontend.jobs.build(specs, max_length)

    cost = body_bytes // ID_BYTES_PER_COST if body.text is None else body_bytes
    is_slow = any(media) or any(params.is_slow_to_prepare for params in body.sampling_params)
    jobs = await frontend.preprocessing.run(request, cost, build_jobs, is_slow)
    jobs = frontend.job_router.route(jobs, body, exchange)
    jobs = [_without_prefill_logprobs(job, is_grpc) for job in jobs]
    exchange.reply_headers |= truncation_headers(jobs)
    name, choice_names = request_ids(body.rid, exchange.id, len(jobs), jobs[0].request.n)
    interval = body.sampling_params[0].stream_interval or frontend.config.requests.stream_interval
    return ApiCall(
        caller=caller,
        exchange=exchange,
        jobs=jobs,
        stream_interval=interval if body.stream else None,
        name=name,
        choice_names=choice_names,
    )


def _is_served(model: str, request: Request, frontend: Frontend) -> bool:
    try:
        frontend.models.choose(caller_of(request), model)
    except ApiError as error:
        return error.code != "model_not_found"
    return True


def _without_prefill_logprobs(job: Job, is_grpc: bool) -> Job:
    """A decode worker's job, less the prompt logprobs that the gateway gets from prefill.

    Over gRPC it gets them all. Over HTTP it takes only each token's own, and no alternatives.
    """
    options = job.request.logprob_options
    if not (job.is_decode_only and options) or (options.width and not is_grpc):
        return job
    return job.with_request(logprob_options=replace(options, prompt_from=None))
