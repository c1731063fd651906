"""Writes the EBNF for a narrowed JSON Schema (see `frontend.inputs.constraints.schemas`).

xgrammar's own converter leaves out valid values: escapes in a string of bounded length, a seventh
decimal, a tuple that ends early. A serialized grammar grows with the square of its rules, so each
string and number is one rule.
"""

import json
from functools import partial
from typing import Any

from appliance.grammar.characters import all_but, json_pattern, unescaped_in_json
from appliance.grammar.counted import CountedCharacters
from appliance.grammar.lark import START, lark_rules
from appliance.grammar.numbers import number_pattern
from appliance.grammar.patterns import (
    CountedEnd,
    regex_expression,
    repeat,
    split_counted_end,
    translate_search_pattern,
    translate_terminal,
)
from appliance.grammar.strings import unlisted_key

Schema = dict[str, Any]

# At most 8 in a row, so that no bias can keep an object open. A look-ahead only saves time.
_SPACE_RULE = r'space ::= Regex("[ \\n\\t]{0,8}") (=["{}\[\],:0-9tfn\-])'
_AFTER_STRING = r" (=[ \n\t,:}\]])"
_COMMA = 'space "," space'
_COLON = 'space ":" space'
_NUMBER = "-{0,1}(0|[1-9][0-9]*)([.][0-9]+){0,1}([eE][-+]{0,1}[0-9]+){0,1}"
_ANY_TYPE = ("null", "boolean", "number", "string", "array", "object")
_MAX_UNROLLED = 2  # Of a string's counted characters, each of which is slow to compile.


def schema_ebnf(schema: Schema, counted: CountedCharacters | None) -> str:
    """The grammar of a schema's values. Without `counted`, long strings are slow to compile."""
    return _EbnfWriter(counted).write(schema)


class _EbnfWriter:
    """Collects the rules of one schema.

    Each method returns an expression that can stand in a sequence.
    """

    def __init__(self, counted: CountedCharacters | None) -> None:
        self._counted = counted
        self._names: dict[str, str] = {}  # By body.
        self._bodies: dict[str, str] = {}  # By name.
        self._character_rules: dict[str, None] = {}  # The rules that replace placeholders.

    def write(self, schema: Schema) -> str:
        for name, definition in schema.get("$defs", {}).items():
            self._bodies[name] = self._value(definition)
        root = self._value({key: value for key, value in schema.items() if key != "$defs"})
        if self._character_rules:  # A rule that can never begin keeps them in the grammar.
            self._bodies["never"] = " | ".join(f"never {name}" for name in self._character_rules)
            root += " | never"
        rules = [f"{name} ::= {body}" for name, body in self._bodies.items()]
        return "\n".join([f"root ::= {root}", _SPACE_RULE, *rules])

    def _rule(self, body: str, prefix: str = "r") -> str:
        """The name of a rule with this body. Equal bodies share one."""
        name = self._names.setdefault(body, f"{prefix}{len(self._names)}")
        self._bodies[name] = body
        return name

    def _either(self, options: list[str]) -> str:
        return self._rule(" | ".join(dict.fromkeys(options)))

    def _value(self, schema: Schema | bool) -> str:
        if not isinstance(schema, dict) or not schema:
            return self._any()
        if "$ref" in schema:
            return str(schema["$ref"]).rpartition("/")[2]
        if "anyOf" in schema:
            return self._either([self._value(branch) for branch in schema["anyOf"]])
        if "enum" in schema:
            return self._either([_constant(value) for value in schema["enum"]])
        match schema["type"]:
            case "null":
                return '"null"'
            case "boolean":
                return self._rule('"true" | "false"')
            case "string":
                return self._string(schema)
            case "array":
                return self._array(schema)
            case "object":
                return self._object(schema)
        return self._number(schema)

    def _any(self) -> str:
        if "any" not in self._bodies:
            self._bodies["any"] = ""  # Its arrays and objects refer to it.
            self._bodies["any"] = " | ".join(self._value({"type": kind}) for kind in _ANY_TYPE)
        return "any"

    def _number(self, schema: Schema) -> str:
        if "multipleOf" in schema:
            return self._multiples(schema["multipleOf"])
        if schema == {"type": "number"}:
            return self._rule(regex_expression(_NUMBER))
        is_integer = schema["type"] == "integer"
        pattern = number_pattern(schema.get("minimum"), schema.get("maximum"), is_integer)
        return self._rule(regex_expression(pattern))

    def _multiples(self, step: int) -> str:
        """The multiples of `step`, with a rule for each remainder that digits so far may leave."""
        for remainder in range(step):
            options = ['""'] if remainder == 0 else []
            options += [f'"{d}" m{step}_{(10 * remainder + d) % step}' for d in range(10)]
            self._bodies[f"m{step}_{remainder}"] = " | ".join(options)
        positive = self._either([f'"{d}" m{step}_{d % step}' for d in range(1, 10)])
        return self._either(['"0"', positive, f'"-" {positive}'])

    def _string(self, schema: Schema) -> str:
        if "lark" in schema:  # Only a custom tool's input has it, so a schema has at most one.
            translate = partial(translate_terminal, character_pattern=json_pattern)
            self._bodies |= lark_rules(schema["lark"], translate)
            return self._rule(rf'"\"" {START} "\""' + _AFTER_STRING)
        if "pattern" not in schema:
            anything = CountedEnd(
                "", all_but([]), schema.get("minLength", 0), schema.get("maxLength")
            )
            if counted := self._counted_string(anything):
                return counted
            character = json_pattern(anything.characters)
            return self._quoted(repeat(character, anything.min_count, anything.max_count))
        parts = split_counted_end(schema["pattern"], json_pattern)
        counted = self._counted_string(parts) if parts else None
        if counted:
            return counted
        return self._quoted(translate_search_pattern(schema["pattern"], json_pattern, unrolls=True))

    def _quoted(self, pattern: str) -> str:
        return self._rule(regex_expression(f'"{pattern}"') + _AFTER_STRING)

    def _counted_string(self, parts: CountedEnd) -> str | None:
        """A string that ends with counted characters. None if they are to be unrolled."""
        largest_count = parts.min_count if parts.max_count is None else parts.max_count
        is_short = largest_count <= _MAX_UNROLLED
        if not self._counted or is_short or not unescaped_in_json(parts.characters):
            return None
        name = self._counted.rule_name(parts.characters)
        self._character_rules[name] = None
        self._bodies[name] = json_pattern(parts.characters)
        placeholder = self._counted.placeholder(parts.characters)
        body = rf'{placeholder}{_quantifier(parts.min_count, parts.max_count)} "\""'
        opening = self._rule(regex_expression(f'"{parts.prefix}')) if parts.prefix else r'"\""'
        return f"{opening} {self._rule(body, prefix=f'{name}_x')}"

    def _array(self, schema: Schema) -> str:
        leading = [self._value(item) for item in schema.get("prefixItems", [])]
        min_count = schema.get("minItems", 0)
        max_count = schema.get("maxItems")
        ending = 'space "]"'
        if schema.get("items") is not False and max_count != len(leading):
            item = self._value(schema.get("items", True))
            leading = leading or [item]
            ending = self._more_items(item, len(leading), min_count, max_count) + ending
        for count in reversed(range(len(leading))):  # `ending` becomes what follows so many items.
            separator = _COMMA if count else "space"
            ending = f"{separator} {leading[count]} {ending}"
            if count >= min_count:
                ending = self._either([ending, 'space "]"'])
        return self._rule(f'"[" {ending}')

    def _more_items(self, item: str, count: int, min_count: int, max_count: int | None) -> str:
        """The items that bring `count` of them to between `min_count` and `max_count`."""
        if max_count == count:
            return ""
        max_more = None if max_count is None else max_count - count
        quantifier = _quantifier(max(min_count - count, 0), max_more)
        return f"{self._rule(f'{_COMMA} {item}')}{quantifier} "

    def _object(self, schema: Schema) -> str:
        """An object whose listed keys come in their order, followed by any unlisted ones.

        The rules are built from the last key back to the first. `endings` says, for each number
        of members written so far, what may follow them. Without a maximum, `top_count` stands for
        all larger numbers too.
        """
        listed = schema.get("properties", {})
        required = set(schema.get("required", []))
        min_count = schema.get("minProperties", 0)
        max_count = schema.get("maxProperties")
        top_count = max(min_count, 1) if max_count is None else min(max_count, len(listed) + 1)
        unlisted = self._unlisted_member(schema)
        endings = {}
        for count in range(1, top_count + 1):
            if unlisted:
                endings[count] = (
                    self._more_items(unlisted, count, min_count, max_count) + 'space "}"'
                )
            elif count >= min_count:
                endings[count] = 'space "}"'
        starts = ['space "}"'] if min_count == 0 else []  # What may follow the opening brace.
        if unlisted and endings:
            starts.append(f"space {unlisted} {endings[1]}")
        for key, value in reversed(listed.items()):
            if value is False:
                continue
            member = f"{_constant(key)} {_COLON} {self._value(value)}"
            is_required = key in required
            if is_required:
                starts = []
            if not is_required or top_count > 1:  # Each is needed twice.
                endings = {count: self._as_rule(ending) for count, ending in endings.items()}
            if 1 in endings:
                starts.append(f"space {member} {endings[1]}")
            endings = self._endings_before(
                member,
                endings,
                top_count,
                is_required=is_required,
                has_maximum=max_count is not None,
            )
        return self._either([f'"{{" {start}' for start in starts])

    def _endings_before(
        self,
        member: str,
        after: dict[int, str],
        top_count: int,
        *,
        is_required: bool,
        has_maximum: bool,
    ) -> dict[int, str]:
        """An object's endings before a listed member, given its endings `after` that member."""
        endings = {}
        for count in range(1, top_count + 1):
            next_count = count + 1 if has_maximum else min(count + 1, top_count)
            options = []
            if next_count in after:
                options.append(f"{_COMMA} {member} {after[next_count]}")
            if not is_required and count in after:
                options.append(after[count])
            if options:
                endings[count] = self._either(options) if len(options) > 1 else options[0]
        return endings

    def _unlisted_member(self, schema: Schema) -> str | None:
        """A member whose key is not listed, if there may be one."""
        value = schema.get("additionalProperties", True)
        if value is False:
            return None
        if schema.get("properties"):
            key = self._quoted(unlisted_key(schema["properties"]))
        else:
            key = self._value(schema.get("propertyNames", {"type": "string"}))
        return f"{key} {_COLON} {self._value(value)}"

    def _as_rule(self, expression: str) -> str:
        return expression if expression in self._bodies else self._rule(expression)


def _constant(value: Any) -> str:
    if isinstance(value, dict):
        members = [f"{_constant(key)} {_COLON} {_constant(item)}" for key, item in value.items()]
        return _enclosed("{", members, "}")
    if isinstance(value, list):
        return _enclosed("[", [_constant(item) for item in value], "]")
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return f'("{value}" | "{int(value)}")'
    return _literal(json.dumps(value, ensure_ascii=False))


def _enclosed(opening: str, items: list[str], closing: str) -> str:
    inside = f"{f' {_COMMA} '.join(items)} space" if items else ""
    return f'"{opening}" space {inside} "{closing}"'


def _quantifier(min_count: int, max_count: int | None) -> str:
    if max_count is not None:
        return f"{{{min_count},{max_count}}}"
    return f"{{{min_count},}}" if min_count else "*"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
