"""The request fields that all generation routes share, with their ranges."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    WithJsonSchema,
)

from appliance.frontend import limits
from appliance.frontend.body import Body
from appliance.frontend.constraints.fields import (
    EncodedJson,
    GrammarSource,
    ResponseFormat,
    constraint_rule,
)
from appliance.frontend.constraints.tags import Rule
from appliance.web.errors import invalid


def as_list(value: object) -> object:
    return value if value is None or isinstance(value, list) else [value]


def _few_biases(biases: object) -> object:
    """Pydantic would check a mapping's length only after each of its entries."""
    if isinstance(biases, dict) and len(biases) > limits.MAX_LOGIT_BIASES:
        raise ValueError(f"{len(biases):,} entries, but the limit is {limits.MAX_LOGIT_BIASES:,}")
    return biases


T = TypeVar("T")
# One value for all prompts, or a list with one for each.
PerPrompt = Annotated[
    list[T], Field(max_length=limits.MAX_PROMPTS, fail_fast=True), BeforeValidator(as_list)
]
Label = Annotated[str, Field(max_length=limits.MAX_LABEL_LENGTH)]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
ThinkingBudget = Annotated[int, Field(ge=0, lt=2**31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], Field(max_length=limits.MAX_STOP_STRINGS)]
_Pattern = Annotated[str, Field(max_length=limits.MAX_STOP_PATTERN_LENGTH)]
_Patterns = Annotated[list[_Pattern], Field(max_length=limits.MAX_STOP_PATTERNS)]
_OneOrMore = BeforeValidator(as_list, json_schema_input_type=str | list[str])

_IDS = {"type": "array", "items": {"type": "integer"}}
_TEXTS = [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
_ID_LISTS = [_IDS, {"type": "array", "items": _IDS}]
# Prompts are checked by `jobs.py`: a union would report each wrong item of a huge list, four times.
AnyPrompts = Annotated[Any, WithJsonSchema({"anyOf": _TEXTS + _ID_LISTS})]
TextPrompts = Annotated[Any, WithJsonSchema({"anyOf": _TEXTS})]
IdPrompts = Annotated[Any, WithJsonSchema({"anyOf": _ID_LISTS})]


class SamplingDefaults(Body):
    """The fields that a model or an operator may give defaults for."""

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] = 1.0


class CustomParams(Body):
    """SGLang hands these to a request's own code. This one needs none."""

    thinking_budget: ThinkingBudget | None = None


class SamplingFields(SamplingDefaults):
    n: Annotated[int, Field(ge=1, le=limits.MAX_N)] = 1
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few_biases)] = {}
    stop: Annotated[_Stops, _OneOrMore] = []
    stop_regex: Annotated[_Patterns, _OneOrMore] = []
    stop_token_ids: Annotated[list[StrictInt], Field(max_length=limits.MAX_STOP_IDS)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    # As in `transformers`, a tokenizer with a Rust back end adds no spaces either way.
    spaces_between_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    json_schema: EncodedJson = None
    regex: GrammarSource = ""
    ebnf: GrammarSource = ""
    structural_tag: EncodedJson = None
    thinking_budget: ThinkingBudget | None = None
    custom_params: CustomParams = CustomParams()

    @property
    def budget(self) -> int | None:
        """Of tokens in the thought."""
        given = self.thinking_budget
        return self.custom_params.thinking_budget if given is None else given

    @property
    def is_slow(self) -> bool:
        """To prepare, however small its body is."""
        return bool(self.constraints or self.stop_regex)

    @property
    def constraints(self) -> list[str]:
        """The fields that name one."""
        names = "json_schema", "regex", "ebnf", "structural_tag"
        has_format = self.response_format and self.response_format.type != "text"
        named = [name for name in names if getattr(self, name) not in (None, "")]
        return ["response_format"] * bool(has_format) + named

    @property
    def is_closed(self) -> bool:
        """A constraint allows no free text."""
        is_tagged = self.response_format and self.response_format.type == "structural_tag"
        return bool(self.constraints and not (is_tagged or self.structural_tag))

    def rule(self) -> Rule | None:
        if len(named := self.constraints) > 1:
            raise invalid(named[1], f"give one constraint, but there is {named[0]} too")
        return constraint_rule(named[0], getattr(self, named[0])) if named else None
