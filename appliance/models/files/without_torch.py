"""Lets a process use `transformers` for configs and tokenizers without loading torch."""

import os
import sys


def hide_torch() -> None:
    """Call before `transformers` is imported. It saves seconds, and hundreds of megabytes."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
