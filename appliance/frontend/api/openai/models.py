"""/v1/models: the base model, its adapters, and their aliases."""

from datetime import UTC, datetime
from typing import Any

from fastapi import Request

from appliance.access.adapters import BASE_MODEL, Alias
from appliance.access.keys import Scope
from appliance.frontend.context import Frontend, FrontendContext
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.get("/v1/models", openapi_extra=needs(Scope.INFERENCE))
async def list_models(request: Request, frontend: Frontend) -> dict[str, Any]:
    caller = caller_of(request)
    names = frontend.models.served_names(caller)
    cards = [_card(frontend, name, frontend.started_at) for name in names]
    for name, listing in frontend.models.adapters(caller).items():
        cards.append(_card(frontend, name, listing.created_at))
    cards += [_alias_card(frontend, *each) for each in frontend.models.aliases(caller).items()]
    ids = [card["id"] for card in cards] or [None]
    return {
        "object": "list",
        "data": cards,
        "has_more": False,
        "first_id": ids[0],
        "last_id": ids[-1],
    }


@router.get("/v1/models/{model:path}", openapi_extra=needs(Scope.INFERENCE))
async def retrieve_model(model: str, request: Request, frontend: Frontend) -> dict[str, Any]:
    name = frontend.models.choose(caller_of(request), model).name
    if model in frontend.config.requests.aliases:
        return _card(frontend, model, frontend.started_at)
    if alias := frontend.models.aliases(caller_of(request)).get(model):
        return _alias_card(frontend, model, alias)
    listing = frontend.models.adapters(caller_of(request)).get(name)
    return _card(frontend, name, listing.created_at if listing else frontend.started_at)


def _alias_card(frontend: FrontendContext, name: str, alias: Alias) -> dict[str, Any]:
    card = _card(frontend, name, alias.created_at)
    return card | {"parent": None} if alias.model == BASE_MODEL else card


def _card(frontend: FrontendContext, name: str, created: float) -> dict[str, Any]:
    config = frontend.config.requests
    return {
        "id": name,
        "object": "model",
        "created": int(created),
        "owned_by": "appliance",
        "root": config.model_path,
        "parent": None if name in (config.served_name, *config.aliases) else config.served_name,
        "max_model_len": frontend.service.info.max_request_tokens,
        # Anthropic's fields:
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(int(created), UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": frontend.service.info.max_request_tokens,
        "max_tokens": frontend.service.info.max_request_tokens,
    }
