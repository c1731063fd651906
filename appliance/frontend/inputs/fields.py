"""The request fields that all generation routes share, with their ranges."""

from types import MappingProxyType
from typing import Annotated, Any, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    WithJsonSchema,
)

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.constraints.fields import (
    Choices,
    EncodedJson,
    GivenConstraint,
    GrammarSource,
    ResponseFormat,
    StructuredOutputs,
)
from appliance.frontend.inputs.constraints.tags import OutputGrammar
from appliance.frontend.inputs.known_fields import GENERATION_FIELDS, SYNONYMS, unsupported_fields
from appliance.web.errors import invalid


def as_list(value: object) -> object:
    return value if value is None or isinstance(value, list) else [value]


def _few_biases(biases: object) -> object:
    """Checks the number of biases first: pydantic would do so only after each entry."""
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
# Prompts are checked by `prompts.py`: a union would report each wrong item of a list four times.
AnyPrompts = Annotated[Any, WithJsonSchema({"anyOf": _TEXTS + _ID_LISTS})]
TextPrompts = Annotated[Any, WithJsonSchema({"anyOf": _TEXTS})]
IdPrompts = Annotated[Any, WithJsonSchema({"anyOf": _ID_LISTS})]

# The kind of constraint that each of these fields names.
_CONSTRAINT_KINDS = MappingProxyType(
    {
        "json_schema": "json_schema",
        "regex": "regex",
        "ebnf": "ebnf",
        "structural_tag": "structural_tag",
        "guided_json": "json_schema",
        "guided_regex": "regex",
        "guided_choice": "choice",
        "guided_grammar": "ebnf",
        "grammar": "ebnf",
    }
)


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
    """SGLang's parameters for custom logit processors. Only `thinking_budget` is honoured."""

    unsupported = unsupported_fields("return_top_p_token_ids")

    thinking_budget: ThinkingBudget | None = None


class SamplingFields(SamplingDefaults):
    """The fields for sampling, stopping and constraining that every generation route takes."""

    synonyms = SYNONYMS
    unsupported = GENERATION_FIELDS

    n: Annotated[int, Field(ge=1, le=limits.MAX_N)] = 1
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few_biases)] = {}
    allowed_token_ids: Annotated[
        list[StrictInt], Field(max_length=limits.MAX_ALLOWED_IDS, fail_fast=True)
    ] = []
    bad_words: Annotated[list[_Stop], Field(max_length=limits.MAX_BAD_WORDS, fail_fast=True)] = []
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
    guided_json: EncodedJson = None
    guided_regex: GrammarSource = ""
    guided_choice: Choices = []
    guided_grammar: GrammarSource = ""
    grammar: GrammarSource = ""
    structured_outputs: StructuredOutputs | None = None
    thinking_budget: ThinkingBudget | None = None
    custom_params: CustomParams = CustomParams()

    @property
    def reasoning_budget(self) -> int | None:
        """The most tokens that a reply may reason for, if the request limits them."""
        given = self.thinking_budget
        return self.custom_params.thinking_budget if given is None else given

    @property
    def is_slow_to_prepare(self) -> bool:
        """Whether preparing the request can take long, however small its body is."""
        return bool(self.constraints or self.stop_regex or self.bad_words)

    @property
    def constraints(self) -> list[GivenConstraint]:
        """Every constraint that the request names, in any API's field."""
        given = []
        if self.response_format and self.response_format.type != "text":
            given.append(
                GivenConstraint("response_format", "response_format", self.response_format)
            )
        for name, kind in _CONSTRAINT_KINDS.items():
            value = getattr(self, name)
            is_set = bool(value) if kind == "choice" else value not in (None, "")
            if is_set:
                given.append(GivenConstraint(name, kind, value))
        if self.structured_outputs:
            given += self.structured_outputs.constraints()
        return given

    @property
    def is_fully_constrained(self) -> bool:
        """Whether a constraint leaves the answer no free text."""
        return any(not constraint.allows_free_text for constraint in self.constraints)

    def output_grammar(self) -> OutputGrammar | None:
        """The grammar of the answer, from the request's one constraint."""
        given = self.constraints
        if len(given) > 1:
            raise invalid(given[1].field, f"give one constraint, but there is {given[0].field} too")
        return given[0].output_grammar() if given else None
