"""The regex for each `format` of a JSON Schema string that a grammar enforces."""

from collections.abc import Mapping
from types import MappingProxyType

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"  # Counting its length would make each mask slow.
_MAILBOX = r"[\w!#$%&'*+/=?^`{|}~-]+"
_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _ipv6() -> str:
    """Eight groups, or fewer around a `::`. An IPv4 address may follow `::` or `::ffff:`."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{7}}{group}", f"({group}:){{7}}:", f"::([fF]{{4}}:)?{_IPV4}"]
    for before in range(7):
        start = f"({group}:){{{before}}}" if before else ":"
        forms.append(f"{start}:({group}(:{group}){{0,{6 - before}}})?")
    return "|".join(forms)


def _uri_text(others: str) -> str:
    return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{_HEX})"


_AUTHORITY = rf"({_uri_text(':')}*@)?({_uri_text('')}*|\[({_ipv6()})\])(:\d+)?"
_URI_PATH = rf"(//{_AUTHORITY}(/{_uri_text(':@/')}*)?|/?({_uri_text(':@')}{_uri_text(':@/')}*)?)"
FORMATS: Mapping[str, str] = MappingProxyType(
    {
        name: f"^({pattern})$"
        for name, pattern in {
            "date": _DATE,
            "time": _TIME,
            "date-time": f"{_DATE}T{_TIME}",
            "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})",
            "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_LABEL}(\.{_LABEL})+",
            "hostname": rf"{_LABEL}(\.{_LABEL})*",
            "ipv4": _IPV4,
            "ipv6": _ipv6(),
            "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
            "uuid4": rf"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}",
            "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PATH}"
            rf"(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?",
        }.items()
    }
)
