"""The base class of every request body on the data port, and what it does with unknown fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from fastapi.exceptions import RequestValidationError
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import from_json

from appliance.frontend.inputs.json_budget import JsonBudget
from appliance.frontend.inputs.known_fields import (
    HINTS,
    OUTPUT_LIMITS,
    UNSET_AT_MINUS_ONE,
    USUAL_DEFAULTS,
    UnsupportedFields,
    unsupported_fields,
)
from appliance.web.bodies import MAX_FIELDS
from appliance.web.errors import invalid
from appliance.web.ignored import IgnoredFields


@dataclass(slots=True)
class ValidationContext:
    """The state of one request's validation, which all of its nested bodies share."""

    budget: JsonBudget = field(default_factory=JsonBudget)
    ignored: IgnoredFields = field(default_factory=IgnoredFields)
    caller_names: dict[str, str] = field(
        default_factory=dict
    )  # The caller's name for each of ours.


def embedded_json(text: str, info: ValidationInfo) -> Any:
    """The value of JSON that came inside a string. It counts against the request's limits."""
    validation = info.context or ValidationContext()
    validation.budget.charge(text.encode())
    return from_json(text)


class Body(BaseModel):
    """A JSON object of a request, in which null means the default.

    A field that it does not have is read as a synonym, refused, dropped as a hint, or reported as
    ignored: the first of these that applies.
    """

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    synonyms: ClassVar[tuple[tuple[str, ...], ...]] = ()
    unsupported: ClassVar[UnsupportedFields] = unsupported_fields("")
    hints: ClassVar[frozenset[str]] = HINTS  # No answer depends on these.
    nullable: ClassVar[tuple[str, ...]] = ()  # Fields in which null is a value of its own.
    forwarded: ClassVar[frozenset[str]] = frozenset()  # Fields of another body: see `_arrange`.
    _canonical_names: ClassVar[Mapping[str, str]] = {}  # By each name that the body takes.

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Maps each name that a subclass takes, synonyms included, to its field's own."""
        names = set(cls.forwarded)
        for name, info in cls.model_fields.items():
            alias = info.validation_alias or name
            names.update(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
        canonical_names: dict[str, str] = {}
        for group in cls.synonyms:
            if canonical := next((name for name in group if name in names), None):
                canonical_names |= dict.fromkeys(group, canonical)
        cls._canonical_names = canonical_names | {name: name for name in names}

    @classmethod
    def read(cls, data: dict[str, Any], validation: ValidationContext | None = None) -> Self:
        """The validated body. It fails as FastAPI's own validation does."""
        try:
            return cls.model_validate(data, context=validation or ValidationContext())
        except ValidationError as error:
            first = error.errors()[0]
            raise RequestValidationError(
                [{**first, "loc": ("body", *first["loc"])}], body=data
            ) from None

    @classmethod
    def fits(cls, data: dict[str, Any]) -> bool:
        """Where a route takes one of several bodies, it reads the first that says yes."""
        return True

    @classmethod
    def accepted_names(cls) -> frozenset[str]:
        """The names of the fields that it honours, with their synonyms."""
        return frozenset(cls._canonical_names)

    @classmethod
    def knows(cls, name: str) -> bool:
        """Whether it honours or refuses a field of that name."""
        return name in cls._canonical_names or name in cls.unsupported

    @classmethod
    def _arrange(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Puts the `forwarded` fields where they belong."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: object, info: ValidationInfo) -> object:
        """Leaves only the fields that the body has, under their canonical names."""
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_FIELDS:
            raise ValueError(f"{len(data):,} fields, but the limit is {MAX_FIELDS}")
        fields: dict[str, Any] = {}
        for name, value in data.items():
            if value is None and name not in cls.nullable:
                continue
            canonical = cls._canonical_names.get(name)
            path = f"{info.field_name}.{name}" if info.field_name else name
            if canonical:
                if name in UNSET_AT_MINUS_ONE and value == -1:
                    continue
                merge_field(fields, canonical, value, path)
                if canonical not in data and info.context:
                    info.context.caller_names[canonical] = name
            elif name in cls.unsupported:
                refuse_unless_harmless(path, value, cls.unsupported[name])
            elif name in cls.hints:
                continue
            elif cls.model_config.get("extra") == "forbid":
                fields[name] = value  # Pydantic refuses it.
            elif info.context:
                info.context.ignored.add(path)
        return cls._arrange(fields)


def refuse_unless_harmless(path: str, value: object, harmless: tuple[object, ...]) -> None:
    """Refuses an unsupported field, unless it is unset or has a value that asks for nothing."""
    if value is None or (isinstance(value, list) and value.count(None) == len(value)):
        return  # A list of nulls is unset for each prompt of a batch.
    # 0 equals False, but is a value.
    if not any(value == one and (type(value) is bool) == (type(one) is bool) for one in harmless):
        raise invalid(path, "this server does not support it on this route; leave it out")


def merge_field(fields: dict[str, Any], name: str, value: Any, path: str) -> None:
    """Sets a field that may have come under another name, or in another place, already."""
    earlier = fields.get(name)
    if name not in fields or _is_unset(name, earlier):
        fields[name] = value
    elif name in OUTPUT_LIMITS and isinstance(earlier, int) and isinstance(value, int):
        fields[name] = min(earlier, value)
    elif value != earlier and not _is_unset(name, value):
        raise invalid(path, f"{name} is given twice, with different values: give one")


def _is_unset(name: str, value: object) -> bool:
    """Whether a value is what a gateway adds for a field that its caller left out."""
    return value is None or value is False or value in ("", [], {}, USUAL_DEFAULTS.get(name))
