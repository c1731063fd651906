"""Resolves both images' pins from pyproject.toml: `make lock`.

A pin stays as it is while it satisfies pyproject.toml. Arguments go to `uv pip compile`, so
`--upgrade-package NAME` raises one.
"""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from uv import find_uv_bin


@dataclass(frozen=True, kw_only=True)
class Lock:
    """A file of pins, and what it is resolved for."""

    path: str
    extras: tuple[str, ...]
    torch: str  # Fixed, so that no upgrade moves to a release that was never run.
    excluded: tuple[str, ...] = ()


# The CPU image, and the tests.
CPU = Lock(path="constraints.txt", extras=("dev", "clients"), torch="2.13.0")
# The GPU image, and `make` on a machine with a GPU. It is installed whole, with `--no-deps`.
GPU = Lock(
    path="ops/container/constraints-gpu.txt",
    extras=("cuda",),
    torch="2.11.0",
    # FlashInfer needs these only for kernels that we never call.
    excluded=(
        "cuda-python",
        "cuda-tile",
        "nccl-extensions",
        "nccl4py",
        "nvidia-cudnn-frontend",
        "nvidia-cutlass-dsl",
    ),
)


def resolve(lock: Lock, project: Path, uv_flags: Sequence[str] = (), python: str = "3.11") -> None:
    """Rewrites the lock's file in `project`. Pins for our oldest Python suit the later ones."""
    with TemporaryDirectory() as folder:
        constraints, excludes = Path(folder, "constraints.txt"), Path(folder, "excludes.txt")
        constraints.write_text(f"torch=={lock.torch}")
        excludes.write_text("\n".join(lock.excluded))
        command = [
            find_uv_bin(),
            "pip",
            "compile",
            "pyproject.toml",
            *(f"--extra={extra}" for extra in lock.extras),
            f"--constraints={constraints}",
            f"--excludes={excludes}",
            f"--output-file={lock.path}",
            "--python-platform=x86_64-manylinux_2_36",  # Debian 12, the older of the two bases.
            f"--python-version={python}",
            "--custom-compile-command=make lock",
            "--no-annotate",
            "--quiet",
            *uv_flags,
        ]
        subprocess.run(command, cwd=project, check=True)


if __name__ == "__main__":
    for each in CPU, GPU:
        resolve(each, Path(__file__).parents[1], sys.argv[1:])
