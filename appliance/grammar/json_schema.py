"""Writes the EBNF for a narrowed JSON Schema (see `frontend.constraints.schemas`).

xgrammar's own converter leaves out valid values: escapes in a string of bounded length, a seventh
decimal, a tuple that ends early. A serialized grammar grows with the square of its rules, so each
string and number is one rule.
"""

import json
from typing import Any

from appliance.grammar.characters import Ranges, all_but, as_json, plain_in_json
from appliance.grammar.counted import CountedCharacters
from appliance.grammar.numbers import number_pattern
from appliance.grammar.patterns import counted_end, repeat, translate_search_pattern
from appliance.grammar.strings import unlisted_key

Schema = dict[str, Any]

# At most 8 in a row, so that no bias can keep an object open. A look-ahead only saves time.
_SPACE_RULE = r'space ::= Regex("[ \\n\\t]{0,8}") (=["{}\[\],:0-9tfn\-])'
_AFTER_STRING = r" (=[ \n\t,:}\]])"
_COMMA, _COLON = 'space "," space', 'space ":" space'
_NUMBER = "-{0,1}(0|[1-9][0-9]*)([.][0-9]+){0,1}([eE][-+]{0,1}[0-9]+){0,1}"
_ANY_TYPE = ("null", "boolean", "number", "string", "array", "object")
_MAX_UNROLLED = 2  # Of a string's counted characters, each of which is slow to compile.


def schema_ebnf(schema: Schema, counted: CountedCharacters | None) -> str:
    """The grammar of a schema's values. Without `counted`, long strings are slow to compile."""
    return _Writer(counted).write(schema)


def regex_expression(pattern: str) -> str:
    """The body of a rule that matches a respelt pattern."""
    return f"Regex({_literal(pattern)})"


class _Writer:
    """The rules of one schema. Each method returns an expression that can stand in a sequence."""

    def __init__(self, counted: CountedCharacters | None) -> None:
        self._counted = counted
        self._names: dict[str, str] = {}  # By body.
        self._bodies: dict[str, str] = {}  # By name.
        self._characters: dict[str, None] = {}  # The rules that replace placeholders.

    def write(self, schema: Schema) -> str:
        for name, definition in schema.get("$defs", {}).items():
            self._bodies[name] = self._value(definition)
        root = self._value({key: value for key, value in schema.items() if key != "$defs"})
        if self._characters:  # A rule that can never begin keeps them in the grammar.
            self._bodies["never"] = " | ".join(f"never {name}" for name in self._characters)
            root += " | never"
        rules = [f"{name} ::= {body}" for name, body in self._bodies.items()]
        return "\n".join([f"root ::= {root}", _SPACE_RULE, *rules])

    def _rule(self, body: str, prefix: str = "r") -> str:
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
        """A rule for each remainder that the digits so far may leave."""
        for remainder in range(step):
            options = ['""'] if remainder == 0 else []
            options += [f'"{d}" m{step}_{(10 * remainder + d) % step}' for d in range(10)]
            self._bodies[f"m{step}_{remainder}"] = " | ".join(options)
        positive = self._either([f'"{d}" m{step}_{d % step}' for d in range(1, 10)])
        return self._either(['"0"', positive, f'"-" {positive}'])

    def _string(self, schema: Schema) -> str:
        if "pattern" not in schema:
            least, most = schema.get("minLength", 0), schema.get("maxLength")
            counted = self._count("", all_but([]), least, most)
            return counted or self._quoted(repeat(as_json(all_but([])), least, most))
        parts = counted_end(schema["pattern"], as_json)
        if parts and (counted := self._count(*parts)):
            return counted
        return self._quoted(translate_search_pattern(schema["pattern"], as_json, unrolls=True))

    def _quoted(self, pattern: str) -> str:
        return self._rule(regex_expression(f'"{pattern}"') + _AFTER_STRING)

    def _count(self, start: str, characters: Ranges, least: int, most: int | None) -> str | None:
        """A string that ends with counted characters. None if they are to be unrolled."""
        is_short = (least if most is None else most) <= _MAX_UNROLLED
        if not self._counted or is_short or not plain_in_json(characters):
            return None
        name = self._counted.name(characters)
        self._characters[name] = None
        self._bodies[name] = as_json(characters)
        body = rf'{self._counted.placeholder(characters)}{_times(least, most)} "\""'
        opening = self._rule(regex_expression(f'"{start}')) if start else r'"\""'
        return f"{opening} {self._rule(body, prefix=f'{name}_x')}"

    def _array(self, schema: Schema) -> str:
        firsts = [self._value(item) for item in schema.get("prefixItems", [])]
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        ending = 'space "]"'
        if schema.get("items") is not False and most != len(firsts):
            item = self._value(schema.get("items", True))
            firsts = firsts or [item]
            ending = self._more(item, len(firsts), least, most) + ending
        for count in reversed(range(len(firsts))):  # What follows so many items.
            options = [f"{_COMMA if count else 'space'} {firsts[count]} {ending}"]
            ending = self._either([*options, 'space "]"']) if count >= least else options[0]
        return self._rule(f'"[" {ending}')

    def _more(self, item: str, count: int, least: int, most: int | None) -> str:
        """The items that bring `count` of them to between `least` and `most`."""
        if most == count:
            return ""
        times = _times(max(least - count, 0), None if most is None else most - count)
        return f"{self._rule(f'{_COMMA} {item}')}{times} "

    def _object(self, schema: Schema) -> str:
        listed = schema.get("properties", {})
        required = set(schema.get("required", []))
        least, most = schema.get("minProperties", 0), schema.get("maxProperties")
        unlisted = self._unlisted(schema)
        # By the number of members so far: what follows them. Without a maximum, the last of
        # these numbers stands for all larger ones.
        top = max(least, 1) if most is None else min(most, len(listed) + 1)
        endings = {
            count: (self._more(unlisted, count, least, most) if unlisted else "") + 'space "}"'
            for count in range(1, top + 1)
            if unlisted or count >= least
        }
        starts = ['space "}"'] if least == 0 else []
        if unlisted and endings:
            starts.append(f"space {unlisted} {endings[1]}")
        for key, value in reversed(listed.items()):
            if value is False:
                continue
            member = f"{_constant(key)} {_COLON} {self._value(value)}"
            if key in required:
                starts = []
            if key not in required or top > 1:  # Each is needed twice.
                endings = {count: self._named(ending) for count, ending in endings.items()}
            if 1 in endings:
                starts.append(f"space {member} {endings[1]}")
            later, endings = endings, {}
            for count in range(1, top + 1):
                next_count = min(count + 1, top) if most is None else count + 1
                options = [f"{_COMMA} {member} {later[next_count]}"] if next_count in later else []
                if key not in required and count in later:
                    options.append(later[count])
                if options:
                    endings[count] = self._either(options) if options[1:] else options[0]
        return self._either([f'"{{" {start}' for start in starts])

    def _unlisted(self, schema: Schema) -> str | None:
        """A member whose key is not listed, if there may be one."""
        if (value := schema.get("additionalProperties", True)) is False:
            return None
        if schema.get("properties"):
            key = self._quoted(unlisted_key(schema["properties"]))
        else:
            key = self._value(schema.get("propertyNames", {"type": "string"}))
        return f"{key} {_COLON} {self._value(value)}"

    def _named(self, expression: str) -> str:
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


def _times(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
