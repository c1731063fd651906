"""The header that names a request's fields that had no effect."""

from urllib.parse import quote

_HEADER = "x-ignored-fields"
_MAX_NAMES = 16
_MAX_NAME_LENGTH = 64
_MORE = "..."


class IgnoredFields:
    """The names of a request's ignored fields.

    Only the first few are kept, cut short and percent-encoded, since a caller may choose any.
    """

    def __init__(self) -> None:
        self._names: dict[str, None] = {}

    def add(self, name: str) -> None:
        if len(self._names) > _MAX_NAMES:
            return
        encoded = quote(name[: _MAX_NAME_LENGTH + 1], safe="")
        if len(encoded) > _MAX_NAME_LENGTH:
            encoded = encoded[:_MAX_NAME_LENGTH] + _MORE
        self._names[encoded] = None

    def headers(self) -> dict[str, str]:
        names = [*self._names]
        if len(names) > _MAX_NAMES:
            names[-1] = _MORE
        return {_HEADER: ", ".join(names)} if any(names) else {}
