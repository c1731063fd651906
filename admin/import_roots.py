"""Where a call may point for files: under an import root, or at the Hub."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from appliance.config.errors import first_line
from appliance.web.errors import ApiError, invalid

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)(?:@(\w[\w./-]*))?", re.ASCII)


class HubId(NamedTuple):
    """Written as `owner/name`, `owner/name/folder`, and either with `@revision`."""

    repository: str
    folder: str  # Empty, or ending in a slash.
    revision: str | None


class ImportRoots:
    def __init__(self, roots: Sequence[str | Path]) -> None:
        self._roots = [Path(root).resolve() for root in roots]

    def find(self, field: str, source: str) -> Path | HubId:
        """A relative path is looked for under each root, and is otherwise a Hub id."""
        try:
            if source.startswith("/"):
                path = self.confine(field, Path(source))
                if not path.exists():
                    raise invalid(field, f"{source!r} does not exist on the server")
                return path
            for root in self._roots:
                if (path := self.confine(field, root / source)).exists():
                    return path
        except (OSError, RuntimeError) as error:  # Too long a name, or a loop of links.
            raise invalid(field, f"cannot open {source[:200]!r}: {first_line(error)}") from None
        if ".." in source or not (parts := _HUB_ID.fullmatch(source)):
            raise invalid(field, f"{source!r} is neither under an import root nor a Hub id")
        return HubId(parts[1], parts[2] and f"{parts[2][1:]}/", parts[3])

    def confine(self, field: str, path: Path) -> Path:
        """Links are followed first. Whether a path outside exists is never told."""
        real = path.resolve()
        if not any(real.is_relative_to(root) for root in self._roots):
            raise invalid(
                field, f"{str(path)[:200]!r} is outside the import roots: see --import-root"
            )
        return real


@contextmanager
def hub_errors(field: str, place: HubId) -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except Exception as error:  # Which error the network raises depends on the client's version.
        from appliance.models.files.hub import FetchError, explain

        cause = error.__cause__ if isinstance(error, FetchError) else error
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            raise cause from None
        raise invalid(
            field,
            f"{place.repository} is not under an import root, and could not be fetched from the "
            f"Hub: {explain(error, place.revision)}",
        ) from None
