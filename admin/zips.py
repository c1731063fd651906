"""Opens zip files so that a damaged one can be told from a failing disk."""

import errno
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_DAMAGE = zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError


@contextmanager
def opened_zip(file: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """Opens a zip. Any damage, which `zipfile` reports in many ways, raises `BadZipFile`."""
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except _DAMAGE as error:
        raise zipfile.BadZipFile(str(error)) from None
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):  # From bzip2, and from a seek before the start.
            raise
        raise zipfile.BadZipFile(str(error)) from None
