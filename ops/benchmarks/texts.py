"""Real text for benchmarks: this project's own files, as they were in release 0.1.0.

Reading them from that commit keeps a workload the same while the files change.
"""

import subprocess
from pathlib import Path

RELEASE_COMMIT = "0d6bfcb"


def released_text(path: str) -> str:
    """The text of a file, by its path in the release. It needs a clone with the full history."""
    command = ["git", "show", f"{RELEASE_COMMIT}:{path}"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, encoding="utf-8")
