"""SGLang's and vLLM's routes for loading and unloading LoRA adapters."""

from typing import Any
from urllib.parse import quote

from fastapi import Request
from fastapi.responses import PlainTextResponse

from appliance.access.keys import Scope
from appliance.frontend.context import Frontend, FrontendContext
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label
from appliance.web.errors import ApiError
from appliance.web.routing import needs, new_router

router = new_router()


class UnloadRequest(Body):
    """The adapter to unload."""

    lora_name: Label


class LoadRequest(UnloadRequest):
    """The adapter to load, and the name to serve it under."""

    lora_path: Label
    pinned: bool = False


class ReloadRequest(LoadRequest):
    """vLLM's body, which can also replace an adapter."""

    load_inplace: bool = False


@router.post("/load_lora_adapter", openapi_extra=needs(Scope.ADAPTERS, action="adapter.create"))
async def load_lora_adapter(
    body: LoadRequest, request: Request, frontend: Frontend
) -> dict[str, Any]:
    fields = {"name": body.lora_name, "source": body.lora_path, "pinned": body.pinned}
    return await _call_admin(request, frontend, "POST", "/adapters", fields)


@router.post("/unload_lora_adapter", openapi_extra=needs(Scope.ADAPTERS, action="adapter.delete"))
async def unload_lora_adapter(
    body: UnloadRequest, request: Request, frontend: Frontend
) -> dict[str, Any]:
    """Unloads an adapter, and returns at once. Requests that have it finish with it."""
    return await _call_admin(request, frontend, "DELETE", _path_of(body))


@router.post("/v1/load_lora_adapter", openapi_extra=needs(Scope.ADAPTERS, action="adapter.create"))
async def load_as_vllm(
    body: ReloadRequest, request: Request, frontend: Frontend
) -> PlainTextResponse:
    if body.load_inplace and body.lora_name in frontend.models.adapter_sources():
        change = {"source": body.lora_path} | body.model_dump(
            include={"pinned"}, exclude_unset=True
        )
        await _call_admin(request, frontend, "PUT", _path_of(body), change)
    else:
        await load_lora_adapter(body, request, frontend)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post(
    "/v1/unload_lora_adapter", openapi_extra=needs(Scope.ADAPTERS, action="adapter.delete")
)
async def unload_as_vllm(
    body: UnloadRequest, request: Request, frontend: Frontend
) -> PlainTextResponse:
    await frontend.admin.call(request, _path_of(body), None, "DELETE")
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _path_of(body: UnloadRequest) -> str:
    return f"/adapters/{quote(body.lora_name, safe='')}"


async def _call_admin(
    request: Request, frontend: FrontendContext, method: str, path: str, body: object = None
) -> dict[str, Any]:
    try:
        await frontend.admin.call(request, path, body, method)
    except ApiError as error:
        loaded = frontend.models.adapter_sources()
        raise error.as_sglang_result(error_message=error.message, loaded_adapters=loaded) from None
    return {
        "success": True,
        "error_message": "",
        "loaded_adapters": frontend.models.adapter_sources(),
    }
