"""/v1/models: the base models, their adapters, and the aliases of both."""

from datetime import UTC, datetime
from typing import Any

from fastapi import Request

from appliance.access.keys import Key, Scope
from appliance.frontend.context import Frontend, FrontendContext
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.get("/v1/models", openapi_extra=needs(Scope.INFERENCE))
async def list_models(request: Request, frontend: Frontend) -> dict[str, Any]:
    cards = _cards(frontend, caller_of(request))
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
    caller = caller_of(request)
    selected = frontend.models.for_model(model).choose(caller, model)
    by_name = {card["id"]: card for card in _cards(frontend, caller)}
    return by_name.get(model) or by_name[selected.name]


def _cards(frontend: FrontendContext, caller: Key) -> list[dict[str, Any]]:
    frontend.service.require_started()
    selector = frontend.models.for_model(DEFAULT_MODEL)
    contents = selector.contents
    bases = DEFAULT_MODEL, *contents.models
    shared = {base: _shared_fields(frontend, base) for base in bases}

    def card(name: str, created: float, target: str) -> dict[str, Any]:
        listing = contents.listings.get(target)
        base = listing.base if listing else target
        parent = frontend.config.requests.served_name if base == DEFAULT_MODEL else base
        return shared[base] | {
            "id": name,
            "created": int(created),
            "parent": parent if listing else None,
            "display_name": name,
            "created_at": datetime.fromtimestamp(int(created), UTC).isoformat(),
        }

    return [
        *(card(name, frontend.started_at, DEFAULT_MODEL) for name in selector.served_names(caller)),
        *(
            card(name, contents.models[name].created_at, name)
            for name in selector.added_models(caller)
        ),
        *(card(name, each.created_at, name) for name, each in selector.adapters(caller).items()),
        *(
            card(name, each.created_at, each.model)
            for name, each in selector.aliases(caller).items()
        ),
    ]


def _shared_fields(frontend: FrontendContext, base: str) -> dict[str, Any]:
    """Those of a base model and all its adapters. Some are null until its files have been read."""
    root = max_length = None
    if model := frontend.served_models.named(base):
        config, info = model.context.config, model.engine.info
        root = config.requests.model_path
        max_length = info.max_request_tokens if info else config.model.context_length
    return {
        "object": "model",
        # With any other, smg takes a server that answers /version for vLLM, and speaks its dialect.
        "owned_by": "sglang",
        "root": root,
        "max_model_len": max_length,
        # Anthropic's fields:
        "type": "model",
        "lifecycle": "active",
        "max_input_tokens": max_length,
        "max_tokens": max_length,
    }
