"""Compiled grammars, made off the loop and kept up to a number of bytes."""

import os
import threading
from collections import OrderedDict, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from appliance.config.engine import GrammarConfig
from appliance.config.errors import first_line
from appliance.grammar.loading import load_xgrammar, read_vocabulary
from appliance.grammar.matcher import CompiledGrammar, MaskTimeBudget
from appliance.grammar.worker import CompileWorker
from appliance.protocol.plan import Grammar, PrerequisiteError


class GrammarStore:
    """Keeps the most recently used. A ticket keeps its grammar alive, evicted or not."""

    def __init__(self, config: GrammarConfig) -> None:
        self.bytes = 0
        self._config = config
        self._worker = CompileWorker(config)
        # More than one tenant may use, so that a tenant's slow grammars delay only its own.
        count = min(max((os.cpu_count() or 1) // 2, 4), 16)
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="grammars")
        self._lock, self._loading = threading.Lock(), threading.Lock()
        self._tickets: dict[str, Future[Grammar]] = {}
        self._sizes: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._allowances: defaultdict[str, MaskTimeBudget] = defaultdict(MaskTimeBudget)
        self._loaded: tuple[Any, Any, list[bytes]] | None = None

    def fetch(self, tag: str) -> Future[Grammar]:
        with self._lock:
            if tag in self._sizes:
                self._sizes.move_to_end(tag)
            elif tag not in self._tickets:
                self._tickets[tag] = self._threads.submit(self._make, tag)
            return self._tickets[tag]

    def _make(self, tag: str) -> Grammar:
        try:
            serialized = self._worker.compile(tag)
            xgrammar, vocabulary, spellings = self._library()
            compiled = xgrammar.CompiledGrammar.deserialize_json(serialized, vocabulary)
        except Exception as error:  # Whatever it is, it must end only the requests that wait.
            with self._lock:
                del self._tickets[tag]
            if isinstance(error, PrerequisiteError):
                raise
            raise PrerequisiteError(f"the grammar cannot be loaded: {first_line(error)}") from None
        with self._lock:
            self._sizes[tag] = size = compiled.memory_size_bytes + len(tag)
            self.bytes += size
            while self.bytes > self._config.cache_bytes:
                oldest, size = self._sizes.popitem(last=False)
                del self._tickets[oldest]
                self.bytes -= size
        return CompiledGrammar(xgrammar.GrammarMatcher, compiled, spellings, self._allowances)

    def _library(self) -> tuple[Any, Any, list[bytes]]:
        with self._loading:
            if not self._loaded:
                xgrammar = load_xgrammar()
                vocabulary = read_vocabulary(xgrammar, self._config.vocabulary_file)
                self._loaded = xgrammar, vocabulary, vocabulary.decoded_vocab
            return self._loaded
