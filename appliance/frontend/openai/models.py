"""/v1/models"""

from typing import Any

from fastapi import Request

from appliance.access.keys import Scope
from appliance.frontend.context import Front, FrontContext
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.get("/v1/models", openapi_extra=needs(Scope.INFERENCE))
async def list_models(request: Request, front: Front) -> dict[str, Any]:
    return {
        "object": "list",
        "data": [_card(front)] if front.jobs.may_use(caller_of(request)) else [],
    }


@router.get("/v1/models/{model:path}", openapi_extra=needs(Scope.INFERENCE))
async def retrieve_model(model: str, request: Request, front: Front) -> dict[str, Any]:
    front.jobs.check_model(model, caller_of(request))
    return _card(front)


def _card(front: FrontContext) -> dict[str, Any]:
    config = front.config.requests
    return {
        "id": config.served_name,
        "object": "model",
        "created": front.started_at,
        "owned_by": "appliance",
        "root": config.model_path,
        "parent": None,
        "max_model_len": front.service.info.max_request_tokens,
    }
