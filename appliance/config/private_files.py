"""Files that only their owner may read."""

import contextlib
import os
import secrets
from pathlib import Path


def write_private(path: Path, text: str, replace: bool = True) -> bool:
    """Whole or not at all. Without `replace`, returns False if another was there first."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(f"{text}\n")
            file.flush()
            os.fsync(file.fileno())
        if os.geteuid() == 0:  # A chore run as root must not lock the server's user out.
            owner = path.parent.stat()
            with contextlib.suppress(OSError):
                os.chown(draft, owner.st_uid, owner.st_gid)
        (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True
