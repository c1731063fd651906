"""How every request body on the data port is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Self

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import from_json

from appliance.frontend.json_budget import JsonBudget
from appliance.web.bodies import MAX_FIELDS
from appliance.web.errors import invalid

Lacking = Mapping[str, tuple[object, ...]]


def lacking(names: str, **harmless: tuple[object, ...]) -> Lacking:
    """Known fields that we cannot honour, each with the values that ask for nothing."""
    return MappingProxyType(dict.fromkeys(names.split(), ("", [], {}, False)) | harmless)


@dataclass(slots=True)
class Screening:
    """The state of one request's validation, which all of its nested bodies share."""

    budget: JsonBudget = field(default_factory=JsonBudget)
    spellings: dict[str, str] = field(default_factory=dict)  # The caller's name for each of ours.


def embedded_json(text: str, info: ValidationInfo) -> Any:
    """The value of JSON that came inside a string. It counts against the request's limits."""
    screening = info.context or Screening()
    screening.budget.charge(text.encode())
    return from_json(text)


class Body(BaseModel):
    """Null means the default. Unknown fields are ignored, since gateways add their own."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    unsupported: ClassVar[Lacking] = lacking("")
    nullable: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, data: dict[str, Any], screening: Screening | None = None) -> Self:
        """For a body that FastAPI has not checked. It fails in the same way."""
        try:
            return cls.model_validate(data, context=screening or Screening())
        except ValidationError as error:
            fault = error.errors()[0]
            raise RequestValidationError(
                [{**fault, "loc": ("body", *fault["loc"])}], body=data
            ) from None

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
