"""The fields in which a request names a constraint."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body, embedded_json
from appliance.frontend.inputs.constraints import tags
from appliance.frontend.inputs.constraints.tags import OutputGrammar
from appliance.frontend.inputs.known_fields import unsupported_fields
from appliance.web.errors import invalid

_Marker = Annotated[str, Field(max_length=limits.MAX_LABEL_LENGTH)]
GrammarSource = Annotated[str, Field(max_length=limits.MAX_GRAMMAR_BYTES)]
Choices = Annotated[list[GrammarSource], Field(max_length=limits.MAX_CHOICES, fail_fast=True)]
JsonSchema = dict[str, Any] | bool


def _decoded(value: object, info: ValidationInfo) -> object:
    """SGLang sends JSON inside a string, and an empty one for none."""
    return (embedded_json(value, info) if value else None) if isinstance(value, str) else value


EncodedJson = Annotated[Any, BeforeValidator(_decoded, json_schema_input_type=str | dict[str, Any])]


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    schema_: JsonSchema = Field(alias="schema")
    strict: bool = False


class Structure(Body):
    begin: _Marker
    schema_: JsonSchema = Field(True, alias="schema")
    end: _Marker


class ResponseFormat(Body):
    unsupported = unsupported_fields("at_least_one stop_after_first format")
    hints = Body.hints | {"name", "description"}  # They stand beside a flat `schema`.

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: JsonSchema | None = Field(None, alias="schema")
    strict: bool = False
    structures: Annotated[list[Structure], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    triggers: Annotated[list[_Marker], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []

    def output_grammar(self, field: str) -> OutputGrammar | None:
        if self.type == "json_object":
            return tags.schema_grammar(field, {"type": "object"})
        if self.type == "json_schema":
            source = self.json_schema or self
            if source.schema_ is None:
                raise invalid(field, "it needs json_schema.schema")
            return tags.schema_grammar(field, source.schema_, source.strict)
        return self._structures(field) if self.type == "structural_tag" else None

    def _structures(self, field: str) -> OutputGrammar:
        if not self.structures or not self.triggers:
            raise invalid(field, "a structural tag needs structures and triggers")
        grammars = [tags.schema_grammar(field, one.schema_, self.strict) for one in self.structures]
        listed = [
            {"type": "tag", "begin": one.begin, "content": grammar.tag, "end": one.end}
            for one, grammar in zip(self.structures, grammars, strict=True)
        ]
        tag = {"type": "triggered_tags", "triggers": self.triggers, "tags": listed}
        pairs = tuple((one.begin, one.end) for one in self.structures if one.end)
        return OutputGrammar(
            field, tag, frozenset().union(*(r.unenforced for r in grammars)), True, pairs
        )


class StructuredOutputs(Body):
    """The object in which vLLM's clients name a constraint."""

    unsupported = unsupported_fields(
        "whitespace_pattern disable_any_whitespace disable_additional_properties"
    )

    json_: EncodedJson = Field(None, alias="json")
    json_object: bool = False
    regex: GrammarSource = ""
    choice: Choices = []
    grammar: GrammarSource = ""
    structural_tag: EncodedJson = None

    def constraints(self) -> list["GivenConstraint"]:
        given = [
            ("json", "json_schema", self.json_),
            ("json_object", "json_schema", {"type": "object"} if self.json_object else None),
            ("regex", "regex", self.regex),
            ("choice", "choice", self.choice),
            ("grammar", "ebnf", self.grammar),
            ("structural_tag", "structural_tag", self.structural_tag),
        ]
        return [
            GivenConstraint(f"structured_outputs.{name}", kind, value)
            for name, kind, value in given
            if value not in (None, "", [])
        ]


class GivenConstraint(NamedTuple):
    """A constraint as a request spells it."""

    field: str
    kind: str
    value: Any

    @property
    def is_tagged(self) -> bool:
        """Whether it allows free text around its structures."""
        kind: str = self.value.type if self.kind == "response_format" else self.kind
        return kind == "structural_tag"


def constraint_grammar(field: str, kind: str, given: Any) -> OutputGrammar | None:
    match kind:
        case "json_schema":
            return tags.schema_grammar(field, given)
        case "choice":
            return OutputGrammar(field, tags.either(*map(tags.sequence, given)))
        case "regex":
            try:
                return OutputGrammar(field, tags.pattern(given))
            except ValueError as error:
                raise invalid(field, str(error)) from None
        case "ebnf":
            return OutputGrammar(field, {"type": "grammar", "grammar": given})
        case "structural_tag":
            try:
                given = ResponseFormat.model_validate(given | {"type": kind})
            except (ValidationError, TypeError):
                raise invalid(
                    field, "it needs triggers, and structures of {begin, schema, end}"
                ) from None
    grammar: OutputGrammar | None = given.output_grammar(field)
    return grammar
