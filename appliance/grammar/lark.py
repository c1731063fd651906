"""Translates a Lark grammar into EBNF, for a text that is written plainly or in a JSON string.

xgrammar reads Lark too, but only for plain text, and only in the engine. A terminal may end
wherever its pattern matches, as with Lark's `dynamic_complete` lexer.
"""

import json
import re
from collections import deque
from collections.abc import Callable
from types import MappingProxyType

from appliance.grammar.patterns import NotRegularError, regex_expression

START = "lark_start"  # The rule for the whole text. Every rule's name has this prefix.
_MAX_LENGTH = 1 << 16
_MAX_DEPTH = 64
_TOKEN = re.compile(
    r"""(?P<space> [ \t\r]+ | (?://|\#).* | \\[ \t\r]*\n )
      | "(?:\\.|[^"\\\n])*"i?
      | /(?:\\.|[^/\\\n])+/[imslux]*
      | %?\w+ | -> | \.\. | [\s\S]""",
    re.VERBOSE,
)
_NAME = re.compile(r"_*[A-Za-z][A-Za-z0-9_]*")
_ENDS = frozenset(["|", ")", "]", "->", "\n", ""])  # Of a sequence.
_EXTENSIONS = frozenset("%<@&~{")  # Directives, model tokens, other grammars, sets and templates.
_INT = "[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INT}[eE][+-]?{_INT}|{_DECIMAL}(?:[eE][+-]?{_INT})?)"
_COMMON = MappingProxyType(  # The terminals of `%import common`.
    {
        "DIGIT": "[0-9]",
        "HEXDIGIT": "[0-9a-fA-F]",
        "INT": _INT,
        "SIGNED_INT": f"[+-]?{_INT}",
        "DECIMAL": _DECIMAL,
        "FLOAT": _FLOAT,
        "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
        "NUMBER": f"{_FLOAT}|{_INT}",
        "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
        "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
        "LCASE_LETTER": "[a-z]",
        "UCASE_LETTER": "[A-Z]",
        "LETTER": "[A-Za-z]",
        "WORD": "[A-Za-z]+",
        "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
        "WS_INLINE": r"[ \t]+",
        "WS": r"[ \t\f\r\n]+",
        "CR": r"\r",
        "LF": r"\n",
        "NEWLINE": r"(?:\r?\n)+",
        "SH_COMMENT": "#.*",
        "CPP_COMMENT": "//.*",
        "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
        "SQL_COMMENT": "--.*",
    }
)


class UnenforceableError(ValueError):
    """A Lark grammar may be valid, but uses something that no grammar here can enforce."""


def lark_rules(definition: str, translate: Callable[[str], str]) -> dict[str, str]:
    """The EBNF rules' bodies, by name. `translate` rewrites a terminal. Raises ValueError."""
    if len(definition) > _MAX_LENGTH:
        raise UnenforceableError(f"it is longer than {_MAX_LENGTH:,} characters")
    try:
        return _LarkReader(definition, translate).read()
    except NotRegularError as error:
        raise UnenforceableError(str(error)) from None


def _tokens(definition: str) -> deque[str]:
    """The grammar's tokens, with a line end only after each statement."""
    tokens: deque[str] = deque()
    for match in _TOKEN.finditer(definition + "\n"):
        token = match[0]
        is_line_start = not tokens or tokens[-1] == "\n"
        if match["space"] or (token == "\n" and is_line_start):
            continue
        if token == "|" and tokens and is_line_start:
            tokens.pop()
        tokens.append(token)
    return tokens


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[0].isupper()


def _literal_text(token: str) -> str:
    try:
        text: str = json.loads(token, strict=False)
    except ValueError:  # Lark has more escapes than JSON.
        raise UnenforceableError(f"cannot read the string {token[:80]}") from None
    return text


class _LarkReader:
    """One pass over a grammar's statements, which writes their rules."""

    def __init__(self, definition: str, translate: Callable[[str], str]) -> None:
        self._tokens = _tokens(definition)
        self._translate = translate
        self._has_ignored = "%ignore" in self._tokens
        self._rules: dict[str, str] = {}
        self._pattern_rules: dict[str, str] = {}  # Their names, by pattern.
        self._ignored: list[str] = []
        self._used = {"start"}
        self._is_in_terminal = False

    def read(self) -> dict[str, str]:
        while self._tokens:
            self._statement()
            self._expect("\n")
        if missing := sorted(name for name in self._used if f"lark_n_{name}" not in self._rules):
            raise ValueError(f"{missing[0][:80]!r} is not defined")
        if not self._has_ignored:
            return self._rules | {START: "lark_n_start"}
        ignored = f"({' | '.join(self._ignored)})*"
        return self._rules | {START: "lark_ignored lark_n_start", "lark_ignored": ignored}

    def _statement(self) -> None:
        if self._take("%import"):
            self._import()
        elif self._take("%ignore"):
            self._is_in_terminal = True
            self._ignored.append(self._alternatives(_MAX_DEPTH))
        else:
            self._take("!")  # These two, and a priority, shape only the parse tree.
            self._take("?")
            name = self._name()
            if self._take("."):
                self._take("-")
                self._number()
            if self._peek() == "[":
                raise UnenforceableError("a rule has attributes")
            self._expect(":")
            self._is_in_terminal = _is_terminal(name)
            self._define(name, self._alternatives(_MAX_DEPTH))

    def _import(self) -> None:
        if not self._take("common"):
            raise UnenforceableError("only `common` can be imported")
        if self._take("."):
            name = self._name()
            imported = {self._name() if self._take("->") else name: name}
        else:
            self._expect("(")
            names = [self._name()]
            while self._take(","):
                names.append(self._name())
            self._expect(")")
            imported = {name: name for name in names}
        for alias, name in imported.items():
            if name not in _COMMON:
                raise UnenforceableError(f"common.{name[:80]} is not known")
            self._define(alias, self._pattern_rule(_COMMON[name]))

    def _define(self, name: str, body: str) -> None:
        if self._rules.setdefault(f"lark_n_{name}", body) != body:
            raise ValueError(f"{name[:80]!r} is defined twice")

    def _alternatives(self, depth_left: int) -> str:
        if not depth_left:
            raise UnenforceableError("it is nested too deeply")
        options = []
        while True:
            items = []
            while self._peek() not in _ENDS:
                items.append(self._atom(depth_left - 1) + self._quantifier())
            options.append(" ".join(items) or '""')
            if self._take("->"):
                self._name()
            if not self._take("|"):
                return " | ".join(options)

    def _atom(self, depth_left: int) -> str:
        if self._take("("):
            inside = self._alternatives(depth_left)
            self._expect(")")
            return f"({inside})"
        if self._take("["):
            inside = self._alternatives(depth_left)
            self._expect("]")
            return f"(({inside})?)"
        token = self._peek()
        if token[0] in '"/' and len(token) > 1:
            rule = self._pattern_rule(self._pattern())
        else:
            self._used.add(self._name())
            rule = f"lark_n_{token}"
            if not _is_terminal(token):
                return rule
        return f"({rule} lark_ignored)" if self._has_ignored and not self._is_in_terminal else rule

    def _pattern(self) -> str:
        """The regex for a string, a range of characters, or a regex with its flags."""
        token = self._tokens.popleft()
        inside, _, flags = token[1:].rpartition(token[0])
        if token[0] == '"':
            inside = re.escape(_literal_text(f'"{inside}"'))
        if token[0] == '"' and self._take(".."):
            if not self._peek().startswith('"'):
                raise self._unexpected()
            inside = f"[{inside}-{re.escape(_literal_text(self._tokens.popleft()))}]"
        flags = flags.replace("l", "").replace("u", "")
        return f"(?{flags}){inside}" if flags else inside

    def _pattern_rule(self, pattern: str) -> str:
        if pattern not in self._pattern_rules:
            name = self._pattern_rules[pattern] = f"lark_p_{len(self._pattern_rules)}"
            self._rules[name] = regex_expression(self._translate(pattern))
        return self._pattern_rules[pattern]

    def _quantifier(self) -> str:
        if self._peek() in ("?", "*", "+"):
            return self._tokens.popleft()
        most: int | None
        if self._take("~"):
            fewest = self._number()
            most = self._number() if self._take("..") else fewest
        elif self._take("{"):
            fewest = most = 0 if self._peek() == "," else self._number()
            if self._take(","):
                most = None if self._peek() == "}" else self._number()
            self._expect("}")
        else:
            return ""
        if most is not None and most < fewest:
            raise ValueError(f"a repeat counts from {fewest} down to {most}")
        return f"{{{fewest},{'' if most is None else most}}}"

    def _number(self) -> int:
        if not re.fullmatch("[0-9]{1,9}", self._peek()):  # It is a template's or a set's syntax.
            raise UnenforceableError(f"{self._peek()[:80]!r} is no count")
        return int(self._tokens.popleft())

    def _name(self) -> str:
        if not _NAME.fullmatch(self._peek()):
            raise self._unexpected()
        return self._tokens.popleft()

    def _peek(self) -> str:
        return self._tokens[0] if self._tokens else ""

    def _take(self, token: str) -> bool:
        is_next = self._peek() == token
        if is_next:
            self._tokens.popleft()
        return is_next

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise self._unexpected()

    def _unexpected(self) -> ValueError:
        token = self._peek()
        kind = UnenforceableError if token[:1] in _EXTENSIONS or token == "-" else ValueError
        return kind(f"unexpected {token[:80]!r}")
