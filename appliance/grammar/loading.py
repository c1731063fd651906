"""Loads xgrammar, which no start waits for, and tells it the vocabulary."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import msgspec

from appliance.protocol.request import GrammarVocabulary


def load_xgrammar() -> Any:
    """A request waits for this, and a gateway may give up on it within seconds.

    So it goes without `transformers`, of which it takes three class names; and without
    `ml_dtypes`, which is optional, and whose import holds the interpreter's lock for a second.
    """
    stand_in = ModuleType("transformers")
    for name in "PreTrainedTokenizerBase", "PreTrainedTokenizerFast", "LogitsProcessor":
        setattr(stand_in, name, object)
    with _unless_loaded("transformers", stand_in), _unless_loaded("ml_dtypes", None):
        import xgrammar
    return xgrammar


def load_xgrammar_without_torch() -> Any:
    """For a process that only compiles: xgrammar names torch as it loads, and needs it no more."""
    with _unless_loaded("torch", None), _unless_loaded("ml_dtypes", None):
        import_module("tvm_ffi")  # Its binding would use a stand-in, and can do with none.
    with _unless_loaded("torch", MagicMock()):
        return load_xgrammar()


def read_vocabulary(xgrammar: Any, file: str) -> Any:
    spellings = msgspec.msgpack.decode(Path(file).read_bytes(), type=GrammarVocabulary)
    return xgrammar.TokenizerInfo(spellings.tokens, stop_token_ids=spellings.end_ids)


@contextmanager
def _unless_loaded(name: str, stand_in: Any) -> Iterator[None]:
    """With None, importing it fails."""
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if sys.modules.get(name) is stand_in:
            sys.modules.pop(name, None)
