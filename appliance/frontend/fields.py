"""The request fields that all generation routes share, with their ranges."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    WithJsonSchema,
    model_validator,
)

from appliance.frontend import limits
from appliance.web.errors import invalid
from appliance.web.routing import MAX_FIELDS


def as_list(value: object) -> object:
    return value if value is None or isinstance(value, list) else [value]


def _few_biases(biases: object) -> object:
    """Pydantic would check a mapping's length only after each of its entries."""
    if isinstance(biases, dict) and len(biases) > limits.MAX_LOGIT_BIASES:
        raise ValueError(f"{len(biases):,} entries, but the limit is {limits.MAX_LOGIT_BIASES:,}")
    return biases


Label = Annotated[str, Field(max_length=limits.MAX_LABEL_LENGTH)]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], Field(max_length=limits.MAX_STOP_STRINGS)]

_IDS = {"type": "array", "items": {"type": "integer"}}
_TEXTS = [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
_ID_LISTS = [_IDS, {"type": "array", "items": _IDS}]
# Prompts are checked by `jobs.py`: a union would report each wrong item of a huge list, four times.
AnyPrompts = Annotated[Any, WithJsonSchema({"anyOf": _TEXTS + _ID_LISTS})]
TextPrompts = Annotated[Any, WithJsonSchema({"anyOf": _TEXTS})]
IdPrompts = Annotated[Any, WithJsonSchema({"anyOf": _ID_LISTS})]

Lacking = Mapping[str, tuple[object, ...]]


def lacking(names: str, **harmless: tuple[object, ...]) -> Lacking:
    """Known fields that we cannot honour, each with the values that ask for nothing."""
    return MappingProxyType(dict.fromkeys(names.split(), ("", [], {}, False)) | harmless)


class Body(BaseModel):
    """Null means the default. Unknown fields are ignored, since gateways add their own."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    unsupported: ClassVar[Lacking] = lacking("")
    nullable: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_FIELDS:
            raise ValueError(f"{len(data):,} fields, but the limit is {MAX_FIELDS}")
        for name, harmless in cls.unsupported.items():
            value = data.get(name)
            if isinstance(value, list) and value.count(None) == len(value):  # Unset for a batch.
                continue
            # Compared with its type, since 0 equals False but is a value.
            if value is not None and not any(
                type(value) is type(h) and value == h for h in harmless
            ):
                raise invalid(name, "this server does not support it; leave it out")
        return {
            name: value
            for name, value in data.items()
            if name not in cls.unsupported and (value is not None or name in cls.nullable)
        }


class SamplingDefaults(Body):
    """The fields that a model or an operator may give defaults for."""

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] = 1.0


class SamplingFields(SamplingDefaults):
    n: Annotated[int, Field(ge=1, le=limits.MAX_N)] = 1
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few_biases)] = {}
    stop: Annotated[_Stops, BeforeValidator(as_list, json_schema_input_type=str | list[str])] = []
    stop_token_ids: Annotated[list[StrictInt], Field(max_length=limits.MAX_STOP_IDS)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    # As in `transformers`, a tokenizer with a Rust back end adds no spaces either way.
    spaces_between_special_tokens: bool = True
