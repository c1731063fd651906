"""/v1/models"""

from typing import Any

from fastapi import Request

from appliance.access.keys import Scope
from appliance.frontend.context import Front, FrontContext
from appliance.frontend.served import may_use
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.get("/v1/models", openapi_extra=needs(Scope.INFERENCE))
async def list_models(request: Request, front: Front) -> dict[str, Any]:
    caller, base = caller_of(request), front.models.base.name
    cards = [_card(front, base, front.started_at)] if may_use(caller, base) else []
    cards += [_card(front, name, a.created_at) for name, a in front.models.adapters(caller).items()]
    return {"object": "list", "data": cards}


@router.get("/v1/models/{model:path}", openapi_extra=needs(Scope.INFERENCE))
async def retrieve_model(model: str, request: Request, front: Front) -> dict[str, Any]:
    name = front.models.choose(caller_of(request), model).name
    listing = front.models.adapters(caller_of(request)).get(name)
    return _card(front, name, listing.created_at if listing else front.started_at)


def _card(front: FrontContext, name: str, created: float) -> dict[str, Any]:
    config = front.config.requests
    return {
        "id": name,
        "object": "model",
        "created": int(created),
        "owned_by": "appliance",
        "root": config.model_path,
        "parent": None if name == config.served_name else config.served_name,
        "max_model_len": front.service.info.max_request_tokens,
    }
