"""Patterns for text that must avoid certain words."""

from collections.abc import Callable, Iterable

from appliance.grammar.characters import (
    Ranges,
    all_but,
    json_pattern,
    ranges_of,
    text_pattern,
    without,
)

_Trie = dict[str, "_Trie"]  # The key "" marks the end of a word.


def unlisted_key(listed: Iterable[str]) -> str:
    """The pattern for what stands between the quotes of any key but those listed.

    Until it has left them, it has one spelling for each character, so that no escape repeats one.
    """
    words = list(listed)
    trie: _Trie = {}
    for word in words:
        node = trie
        for character in [*word, ""]:
            node = node.setdefault(character, {})
    used = ranges_of("".join(words))

    def other_used(node: _Trie) -> str | None:
        others = without(used, ranges_of("".join(node)))
        return json_pattern(others) if others else None

    # A class that begins most tokens is slow to compile, so all prefixes share the widest.
    exits = [f"{_paths(trie, lambda _: '')}{json_pattern(all_but(used))}", _paths(trie, other_used)]
    longer = f"({'|'.join(filter(None, exits))}){json_pattern(all_but([]))}*"
    shorter = _paths(trie, lambda node: None if "" in node else "")
    return longer if shorter is None else f"({longer}|{shorter})"


def text_without(marker: str, characters: Ranges, may_be_empty: bool = True) -> str:
    """The pattern for a run of these characters, among which are a marker's, without the marker.

    What is kept out is the marker's longest end whose first character comes only once in it.
    """
    while marker[0] in marker[1:]:
        marker = marker[1:]
    plain = text_pattern(without(characters, ranges_of(marker[0])))
    follows = ""  # What may come after the marker's first character.
    for character in reversed(marker[1:]):
        other = text_pattern(without(characters, ranges_of(marker[0] + character)))
        same = f"|{text_pattern(ranges_of(character))}{follows}" if follows else ""
        follows = f"({other}{plain}*{same}){{0,1}}"
    marked = f"({text_pattern(ranges_of(marker[0]))}{follows})"
    return f"{plain}*{marked}*" if may_be_empty else f"({plain}+|{marked}){marked}*"


def _paths(node: _Trie, ending: Callable[[_Trie], str | None]) -> str | None:
    """The pattern for a path into the trie and then its node's `ending`. None matches nothing."""
    own_ending = ending(node)
    options = [] if own_ending is None else [own_ending]
    for character, child in node.items():
        rest = _paths(child, ending) if character else None
        if rest is not None:
            options.append(json_pattern(ranges_of(character)) + rest)
    return f"({'|'.join(options)})" if options else None
