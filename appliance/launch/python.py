"""Starts another Python process on this copy of the package."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import appliance


def python_command(module: str, *args: str) -> list[str]:
    """The command that runs a module. -P keeps the working folder's packages from hiding ours."""
    return [sys.executable, "-P", "-m", module, *args]


def python_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """`environment`, with this package on PYTHONPATH if it was found in the working folder.

    That is the case for `python -m appliance` in a checkout.
    """
    root = str(Path(appliance.__file__).parents[1])
    if sys.path[0] != root:
        return dict(environment)
    path = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
    return {**environment, "PYTHONPATH": path}
