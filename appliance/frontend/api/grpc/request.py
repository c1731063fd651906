"""Converts a gRPC GenerateRequest to the body of /generate, which then validates it."""

from base64 import b64encode
from types import MappingProxyType
from typing import Any

from google.protobuf.json_format import MessageToDict

from appliance.frontend.api.sglang.request import GenerateRequest
from appliance.frontend.inputs.body import ValidationContext
from appliance.web.errors import invalid

# The gRPC name of each of our fields that has another one there.
GRPC_FIELD_NAMES = MappingProxyType(
    {"lora_path": "lora_id", "rid": "request_id", "ebnf": "ebnf_grammar"}
)
_PLAIN_SAMPLING_FIELDS = (
    "temperature min_p frequency_penalty presence_penalty min_new_tokens ignore_eos no_stop_trim "
    "skip_special_tokens spaces_between_special_tokens"
)
_NEVER_ZERO = "top_p", "top_k", "repetition_penalty", "n"  # So in these, 0 means unset.
_PREPROCESSED_FIELDS = "pixel_values", "model_specific_tensors", "mm_placeholders"


def check_lengths(message: Any, limit: int) -> None:
    """Refuses a repeated field of more than `limit` values, before any of them is converted."""
    for field, value in message.ListFields():
        if field.is_repeated:
            if len(value) > limit:
                raise invalid(field.name, f"{len(value):,} values, but the limit is {limit:,}")
        elif field.message_type:
            check_lengths(value, limit)


def as_body(
    message: Any, hidden_size: int, validation: ValidationContext | None = None
) -> GenerateRequest:
    body = {
        "rid": message.request_id or None,
        "input_ids": [*message.tokenized.input_ids],
        "sampling_params": _sampling_params(message),
        "lora_path": message.lora_id or None,
        "token_ids_logprob": [*message.token_ids_logprob] or None,
        **_media_fields(message.mm_inputs),
    }
    same = "stream return_logprob logprob_start_len top_logprobs_num return_hidden_states"
    for name in [*same.split(), "custom_logit_processor", "require_reasoning"]:
        body[name] = getattr(message, name)
    if values := [*message.input_embeds]:
        rows = [values[i : i + hidden_size] for i in range(0, len(values), hidden_size)]
        body |= {"input_embeds": rows, "input_ids": body["input_ids"] or None}
    if message.HasField("data_parallel_rank"):
        body["data_parallel_rank"] = message.data_parallel_rank
    if message.HasField("disaggregated_params"):
        given = message.disaggregated_params
        body["bootstrap_host"] = given.bootstrap_host
        body["bootstrap_port"] = given.bootstrap_port or None
        body["bootstrap_room"] = given.bootstrap_room % 2**32
    return GenerateRequest.read(body, validation)


def _sampling_params(message: Any) -> dict[str, Any]:
    if not message.HasField("sampling_params"):
        return {"max_new_tokens": None}
    given = message.sampling_params
    params = {name: getattr(given, name) for name in _PLAIN_SAMPLING_FIELDS.split()}
    params |= {name: getattr(given, name) or None for name in _NEVER_ZERO}
    for name in "max_new_tokens", "stream_interval":
        params[name] = getattr(given, name) if given.HasField(name) else None
    if constraint := given.WhichOneof("constraint"):
        params[constraint.removesuffix("_grammar")] = getattr(given, constraint)
    try:
        params["custom_params"] = MessageToDict(given.custom_params)
    except ValueError:
        raise invalid("sampling_params.custom_params", "a number is not finite") from None
    return params | {
        "stop": [*given.stop],
        "stop_token_ids": [*given.stop_token_ids],
        "logit_bias": dict(given.logit_bias),
    }


def _media_fields(given: Any) -> dict[str, list[str]]:
    for field, _ in given.ListFields():
        if field.name in _PREPROCESSED_FIELDS:
            advice = "send the files in image_data, or let the gateway call this server over HTTP"
            raise invalid(f"mm_inputs.{field.name}", f"this server prepares media itself: {advice}")
    media = {}
    for kind in "image", "video", "audio":
        urls, files = getattr(given, f"{kind}_urls"), getattr(given, f"{kind}_data")
        if urls and files:
            raise invalid(f"mm_inputs.{kind}_urls", f"with {kind}_data too, their order is unknown")
        media[f"{kind}_data"] = [*urls, *(b64encode(file).decode() for file in files)]
    return media
