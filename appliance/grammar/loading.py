"""Imports xgrammar on first use, so that no start waits for it, and reads its vocabulary."""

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
    """Imports xgrammar quickly, since a request waits, and a gateway may give up within seconds.

    So it goes without `transformers`, of which it takes three class names; and without `ml_dtypes`,
    which is optional, and whose import holds the interpreter's lock for a second.
    """
    stub = ModuleType("transformers")
    for name in "PreTrainedTokenizerBase", "PreTrainedTokenizerFast", "LogitsProcessor":
        setattr(stub, name, object)
    with _stubbed("transformers", stub), _stubbed("ml_dtypes", None):
        import xgrammar
    return xgrammar


def load_xgrammar_without_torch() -> Any:
    """Imports xgrammar for a process that only compiles, and so never calls torch."""
    with _stubbed("torch", None), _stubbed("ml_dtypes", None):
        import_module("tvm_ffi")  # Its binding would use a stub of torch, but can do without.
    with _stubbed("torch", MagicMock()):
        return load_xgrammar()


def read_vocabulary(xgrammar: Any, file: str) -> Any:
    """xgrammar's `TokenizerInfo` for the vocabulary that a frontend has written to `file`."""
    vocabulary = msgspec.msgpack.decode(Path(file).read_bytes(), type=GrammarVocabulary)
    return xgrammar.TokenizerInfo(vocabulary.tokens, stop_token_ids=vocabulary.end_ids)


@contextmanager
def _stubbed(name: str, stub: Any) -> Iterator[None]:
    """Puts a stub in a module's place, unless it is loaded. With None, importing it fails."""
    sys.modules.setdefault(name, stub)
    try:
        yield
    finally:
        if sys.modules.get(name) is stub:
            sys.modules.pop(name, None)
