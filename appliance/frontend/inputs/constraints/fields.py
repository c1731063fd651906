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
    """Decodes JSON that came inside a string, as SGLang sends it. An empty string is none."""
    return (embedded_json(value, info) if value else None) if isinstance(value, str) else value


EncodedJson = Annotated[Any, BeforeValidator(_decoded, json_schema_input_type=str | dict[str, Any])]


class NamedSchema(Body):
    """The `json_schema` of a response format."""

    name: str = ""
    description: str = ""
    schema_: JsonSchema = Field(alias="schema")
    strict: bool = False


class Structure(Body):
    """One structure of a structural tag: a JSON value between two markers."""

    begin: _Marker
    schema_: JsonSchema = Field(default=True, alias="schema")
    end: _Marker


class ResponseFormat(Body):
    """The form that a reply must take."""

    unsupported = unsupported_fields("at_least_one stop_after_first format")
    hints = Body.hints | {"name", "description"}  # They stand beside a flat `schema`.

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: JsonSchema | None = Field(None, alias="schema")
    strict: bool = False
    structures: Annotated[list[Structure], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    triggers: Annotated[list[_Marker], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []

    def output_grammar(self, field: str) -> OutputGrammar | None:
        """The grammar of an answer in this format. None for plain text."""
        if self.type == "json_object":
            return tags.schema_grammar(field, {"type": "object"})
        if self.type == "json_schema":
            source = self.json_schema or self
            if source.schema_ is None:
                raise invalid(field, "it needs json_schema.schema")
            return tags.schema_grammar(field, source.schema_, source.strict)
        return self._structural_tag_grammar(field) if self.type == "structural_tag" else None

    def _structural_tag_grammar(self, field: str) -> OutputGrammar:
        if not self.structures or not self.triggers:
            raise invalid(field, "a structural tag needs structures and triggers")
        grammars = [tags.schema_grammar(field, one.schema_, self.strict) for one in self.structures]
        listed = [
            {"type": "tag", "begin": one.begin, "content": grammar.tag, "end": one.end}
            for one, grammar in zip(self.structures, grammars, strict=True)
        ]
        return OutputGrammar(
            field,
            {"type": "triggered_tags", "triggers": self.triggers, "tags": listed},
            unenforced=frozenset(keyword for grammar in grammars for keyword in grammar.unenforced),
            allows_free_text=True,
            structure_markers=tuple((one.begin, one.end) for one in self.structures if one.end),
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
        def named(name: str, kind: str, value: object) -> GivenConstraint:
            return GivenConstraint(f"structured_outputs.{name}", kind, value)

        candidates = [
            named("json", "json_schema", self.json_),
            named("json_object", "json_schema", {"type": "object"} if self.json_object else None),
            named("regex", "regex", self.regex),
            named("choice", "choice", self.choice),
            named("grammar", "ebnf", self.grammar),
            named("structural_tag", "structural_tag", self.structural_tag),
        ]
        return [constraint for constraint in candidates if constraint.value not in (None, "", [])]


class GivenConstraint(NamedTuple):
    """A constraint as a request gives it."""

    field: str
    kind: str
    value: Any

    @property
    def allows_free_text(self) -> bool:
        """Whether it is a structural tag, which allows free text around its structures."""
        kind: str = self.value.type if self.kind == "response_format" else self.kind
        return kind == "structural_tag"

    def output_grammar(self) -> OutputGrammar | None:
        """The grammar of the answer. Raises 400 if the constraint is invalid."""
        field, kind, value = self
        match kind:
            case "json_schema":
                return tags.schema_grammar(field, value)
            case "choice":
                return OutputGrammar(field, tags.either(*map(tags.sequence, value)))
            case "regex":
                try:
                    return OutputGrammar(field, tags.pattern(value))
                except ValueError as error:
                    raise invalid(field, str(error)) from None
            case "ebnf":
                return OutputGrammar(field, {"type": "grammar", "grammar": value})
            case "structural_tag":
                try:
                    response_format = ResponseFormat.model_validate(value | {"type": kind})
                except (ValidationError, TypeError):
                    message = "it needs triggers, and structures of {begin, schema, end}"
                    raise invalid(field, message) from None
            case _:
                response_format = value
        return response_format.output_grammar(field)
