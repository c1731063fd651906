"""Lets a process use `transformers` for configs and tokenizers without loading torch."""

import os
import sys


def hide_torch() -> None:
    """Makes `import torch` fail, which saves seconds and hundreds of megabytes.

    Call it before `transformers` is imported.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
