"""/encode: a prompt's embedding, which is its last token's hidden state at unit length."""

from typing import Annotated, Any

import numpy as np
from fastapi import Request, Response
from pydantic import Field

from appliance.access.keys import Scope
from appliance.frontend.asks import Ask, Job, Named
from appliance.frontend.body import Body, lacking
from appliance.frontend.context import Front
from appliance.frontend.fields import IdPrompts, Label, SamplingFields, TextPrompts
from appliance.frontend.generation import Call, Generation
from appliance.frontend.native.request import PerPrompt, is_batch, sample_ids, source
from appliance.frontend.replies import GenerationResponse, WholeReply, require_finished
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


class EncodeRequest(Body):
    unsupported = lacking("image_data video_data audio_data input_embeds")

    text: TextPrompts = None
    input_ids: IdPrompts = None
    rid: PerPrompt[Label] | None = None
    lora_path: Label | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None


@router.post("/encode", openapi_extra=needs(Scope.INFERENCE))
@router.put("/encode", openapi_extra=needs(Scope.INFERENCE))
async def encode(body: EncodeRequest, request: Request, front: Front) -> Response:
    caller, exchange = caller_of(request), exchange_of(request.scope)
    model = front.models.choose(caller, "", body.lora_path)
    field, given = source(text=body.text, input_ids=body.input_ids)
    if (body.dimensions or 0) > (size := front.config.model.spec.hidden_size):
        raise invalid("dimensions", f"the model has {size:,}")

    def build() -> list[Job]:
        fields, nothing = SamplingFields(), Named("max_tokens", 0)
        asks = [
            Ask(model, Named(field, prompt), fields, nothing, hidden="last", is_embedding=True)
            for prompt in front.jobs.prompts(field, given)[1]
        ]
        return front.jobs.build(asks, front.service.info.max_request_tokens)

    jobs = await front.jobs.off_loop(len(await request.body()), build)
    name, ids = sample_ids(body.rid, exchange.id, len(jobs), 1)

    def render(generation: Generation) -> Any:
        require_finished(generation)
        replies = []
        for choice, names in zip(generation.choices, ids, strict=True):
            vector = choice.hidden_states()[-1, : body.dimensions]
            meta = {
                "id": names[-1],
                "prompt_tokens": len(choice.request.prompt),
                "cached_tokens": choice.cached_tokens,
                **choice.weight_fields(),
            }
            unit = vector / max(float(np.linalg.norm(vector)), 1e-12)
            replies.append({"embedding": unit.tolist(), "meta_info": meta})
        return replies if is_batch(field, given) else replies[0]

    call = Call(caller, exchange, jobs, None, name, ids)
    return GenerationResponse(front.service, call, WholeReply(render))
