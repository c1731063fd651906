"""Resolves the source that a request names: a path under an import root, or a Hub id."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from appliance.config.errors import first_line
from appliance.web.errors import ApiError, invalid

DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)(?:@(\w[\w./-]*))?", re.ASCII)


class HubId(NamedTuple):
    """A location on the Hugging Face Hub.

    It is written as `owner/name` or `owner/name/folder`, and either may end in `@revision`.
    """

    repository: str
    folder: str  # Empty, or ending in a slash.
    revision: str | None


class ImportRoots:
    """The folders (`--import-root`) from which a request may have the server read files."""

    def __init__(self, roots: Sequence[str | Path]) -> None:
        self._roots = [Path(root).resolve() for root in roots]

    def find(self, field: str, source: str) -> Path | HubId:
        """Resolves a source. A relative one is tried under each root, and then as a Hub id."""
        try:
            if source.startswith("/"):
                path = self.confine(field, Path(source))
                if not path.exists():
                    raise invalid(field, f"{source!r} does not exist on the server")
                return path
            for root in self._roots:
                path = self.confine(field, root / source)
                if path.exists():
                    return path
        except (OSError, RuntimeError) as error:  # Too long a name, or a loop of links.
            raise invalid(field, f"cannot open {source[:200]!r}: {first_line(error)}") from None
        parts = _HUB_ID.fullmatch(source)
        if not parts or ".." in source:
            raise invalid(field, f"{source!r} is neither under an import root nor a Hub id")
        repository, subfolder, revision = parts.groups()
        folder = subfolder.removeprefix("/") + "/" if subfolder else ""
        return HubId(repository, folder, revision)

    def confine(self, field: str, path: Path) -> Path:
        """Resolves a path's links, and refuses it if it leads outside the roots.

        The error does not tell whether such a path exists.
        """
        real = path.resolve()
        if not any(real.is_relative_to(root) for root in self._roots):
            raise invalid(
                field, f"{str(path)[:200]!r} is outside the import roots: see --import-root"
            )
        return real


@contextmanager
def hub_errors(field: str, hub_id: HubId) -> Iterator[None]:
    """Turns a failed download into a 400 for `field`. A full disk stays an `OSError`."""
    try:
        yield
    except ApiError:
        raise
    except Exception as error:  # Which error the network raises depends on the client's version.
        from appliance.models.files.hub import FetchError, explain

        cause = error.__cause__ if isinstance(error, FetchError) else error
        if isinstance(cause, OSError) and cause.errno in DISK_FULL_ERRNOS:
            raise cause from None
        raise invalid(
            field,
            f"{hub_id.repository} is not under an import root, and could not be fetched from the "
            f"Hub: {explain(error, hub_id.revision)}",
        ) from None
