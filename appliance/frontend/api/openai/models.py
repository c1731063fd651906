"""/v1/models: the base model and its adapters."""

from typing import Any

from fastapi import Request

from appliance.access.keys import Scope
from appliance.frontend.context import Frontend, FrontendContext
from appliance.frontend.model_selection import may_use
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.get("/v1/models", openapi_extra=needs(Scope.INFERENCE))
async def list_models(request: Request, frontend: Frontend) -> dict[str, Any]:
    caller = caller_of(request)
    base = frontend.models.base.name
    cards = [_card(frontend, base, frontend.started_at)] if may_use(caller, base) else []
    for name, listing in frontend.models.adapters(caller).items():
        cards.append(_card(frontend, name, listing.created_at))
    return {"object": "list", "data": cards}


@router.get("/v1/models/{model:path}", openapi_extra=needs(Scope.INFERENCE))
async def retrieve_model(model: str, request: Request, frontend: Frontend) -> dict[str, Any]:
    name = frontend.models.choose(caller_of(request), model).name
    listing = frontend.models.adapters(caller_of(request)).get(name)
    return _card(frontend, name, listing.created_at if listing else frontend.started_at)


def _card(frontend: FrontendContext, name: str, created: float) -> dict[str, Any]:
    config = frontend.config.requests
    return {
        "id": name,
        "object": "model",
        "created": int(created),
        "owned_by": "appliance",
        "root": config.model_path,
        "parent": None if name == config.served_name else config.served_name,
        "max_model_len": frontend.service.info.max_request_tokens,
    }
