"""Counted characters of a JSON string, with escapes, at the speed of a counted class.

xgrammar makes a mask in microseconds for a negated class under any count, but takes many
milliseconds if the repeated rule has alternatives, as an escape is. Its fast path needs no more
than a deterministic automaton, though. So a grammar is compiled with the class, and with a rule
for the whole character beside it, whose automaton and masks then replace those of the class.
"""

import re
import secrets
from typing import Any

import msgspec

from appliance.grammar.characters import Ranges, all_but, text_pattern, unescaped_in_json, without

_Fields = dict[str, msgspec.Raw]


class CountedCharacters:
    """The sets of characters that one grammar counts."""

    def __init__(self) -> None:
        self._prefix = f"c{secrets.token_hex(8)}_"  # No rule of a caller's EBNF can have it.
        self._names: dict[tuple[tuple[int, int], ...], str] = {}

    def rule_name(self, characters: Ranges) -> str:
        """The name of the rule for a whole character. Rules that count it add `_x` and a number."""
        return self._names.setdefault(tuple(characters), f"{self._prefix}{len(self._names)}c")

    @staticmethod
    def placeholder(characters: Ranges) -> str:
        """The negated class that stands in for the characters.

        xgrammar has one rule for equal classes, so the escaped ones are excluded a second time.
        """
        plain = unescaped_in_json(characters)
        excluded = [*all_but(plain), *without(characters, plain)]
        return rf"[^\ud800-\udfff{text_pattern(excluded)[1:]}"

    def add_escapes(self, serialized: str) -> str:
        """The serialized grammar, with each placeholder replaced by its whole character's rule."""
        if not self._names:
            return serialized
        compiled = msgspec.json.decode(serialized, type=_Fields)
        grammar = msgspec.json.decode(compiled["grammar"], type=_Fields)
        rules = msgspec.json.decode(grammar["rules"])  # Each begins with its name and its body.
        automata = msgspec.json.decode(grammar["per_rule_fsms"], type=list[msgspec.Raw])
        masks = msgspec.json.decode(  # A state begins with its rule and that rule's body.
            compiled["adaptive_token_mask_cache"], type=list[tuple[list[Any], msgspec.Raw]]
        )
        rule_ids = {rule[0]: index for index, rule in enumerate(rules)}
        for name, target in rule_ids.items():
            match = re.fullmatch(rf"({self._prefix}\d+c)_x[\d_]+_repeat", name)
            if not match:
                continue
            source = rule_ids[match[1]]
            target_body = rules[target][1]
            automata[target] = automata[source]
            copied = [
                ([target, target_body, *state[2:]], mask)
                for state, mask in masks
                if state[0] == source
            ]
            masks = [(state, mask) for state, mask in masks if state[0] != target] + copied
        changed = {
            "grammar": {**grammar, "per_rule_fsms": automata},
            "adaptive_token_mask_cache": masks,
        }
        return msgspec.json.encode({**compiled, **changed}).decode()
