"""Asks for a chat reply on behalf of another API, whose own names then stand in any error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from appliance.frontend.body import Body
from appliance.web.app import as_api_error
from appliance.web.errors import ApiError

# Ours and SGLang's, which these APIs take beside their own fields.
_EXTRAS = (
    "top_k min_p seed stop stop_regex stop_token_ids min_tokens ignore_eos logit_bias "
    "frequency_penalty presence_penalty repetition_penalty chat_template_kwargs thinking_budget "
    "regex ebnf lora_path priority cache_salt extra_key rid data_parallel_rank routed_dp_rank "
    "bootstrap_host bootstrap_port bootstrap_room"
)


class TranslatedRequest(Body):
    """The body of an API that is answered as a chat request."""

    chat_fields: SkipJsonSchema[dict[str, Any]] = Field({}, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return data | {"chat_fields": {k: data[k] for k in _EXTRAS.split() if k in data}}


def extras(body: TranslatedRequest) -> dict[str, Any]:
    return body.chat_fields


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except (ApiError, RequestValidationError) as cause:
        error = as_api_error(cause)
        if (own := names.get((error.param or "").partition(".")[0])) and error.param:
            last = error.param.rpartition(".")[2]
            shown = f"{own}, in {last}" if "." in error.param and not last.isdigit() else own
            error.message, error.param = error.message.replace(error.param, shown, 1), own
            raise error from None
        raise
