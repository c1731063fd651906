"""Loads xgrammar, which no start waits for, and tells it the vocabulary."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import msgspec

from appliance.protocol.request import Spellings


def load_xgrammar() -> Any:
    """It imports `transformers` for three class names, which would take seconds."""
    stand_in = ModuleType("transformers")
    for name in "PreTrainedTokenizerBase", "PreTrainedTokenizerFast", "LogitsProcessor":
        setattr(stand_in, name, object)
    sys.modules.setdefault("transformers", stand_in)
    try:
        import xgrammar
    finally:
        if sys.modules.get("transformers") is stand_in:
            del sys.modules["transformers"]
    return xgrammar


def load_xgrammar_without_torch() -> Any:
    """For a process that only compiles. A gateway may give up in the seconds that torch takes."""
    for name in "torch", "ml_dtypes":
        sys.modules[name] = None  # type: ignore[assignment]
    import_module("tvm_ffi")  # xgrammar's binding, for which both are optional.
    sys.modules["torch"] = MagicMock()  # xgrammar names it as it loads, and compiles without it.
    return load_xgrammar()


def read_vocabulary(xgrammar: Any, file: str) -> Any:
    spellings = msgspec.msgpack.decode(Path(file).read_bytes(), type=Spellings)
    return xgrammar.TokenizerInfo(spellings.tokens, stop_token_ids=spellings.end_ids)
