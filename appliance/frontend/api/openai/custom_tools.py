"""Custom tools, whose input is free text. The model sees each as a function with one string."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.constraints.fields import GrammarSource
from appliance.frontend.outputs.parsers.tools import CUSTOM_INPUT, Tool

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,256}$")]


class InputGrammar(Body):
    """The grammar of a custom tool's input."""

    syntax: Literal["lark", "regex"]
    definition: GrammarSource


class InputFormat(Body):
    """What a custom tool's input looks like."""

    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None


class Custom(Body):
    """A tool whose input is free text."""

    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    @property
    def parameters(self) -> dict[str, Any]:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if regex := self._definition("regex"):
            text["pattern"] = f"^(?:{regex})$"
        if lark := self._definition("lark"):
            text["description"] += f" It must follow this Lark grammar:\n{lark}"
        return {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }

    def as_tool(self) -> Tool:
        is_strict = bool(self._definition("regex"))
        return Tool(self.name, self.parameters, is_strict, lark=self._definition("lark"))

    def _definition(self, syntax: str) -> str:
        grammar = self.format.grammar
        return grammar.definition if grammar and grammar.syntax == syntax else ""


def custom_input(arguments: str) -> str:
    """The input in the arguments of a custom tool's call.

    A model that names the argument otherwise is understood. Anything else is passed on whole.
    """
    with suppress(ValueError):
        values = from_json(arguments or "{}", allow_partial="trailing-strings")
        if isinstance(values, dict):
            text = values.get(CUSTOM_INPUT, next(iter(values.values()), ""))
            if isinstance(text, str) and (CUSTOM_INPUT in values or len(values) <= 1):
                return text
    return arguments
