"""The engine's cache of compiled grammars, which compiles off the engine's loop."""

import os
import threading
from collections import OrderedDict, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from appliance.config.engine import GrammarConfig
from appliance.config.errors import first_line
from appliance.grammar.loading import load_xgrammar, read_vocabulary
from appliance.grammar.matcher import CompiledGrammar, MaskTimeBudget
from appliance.grammar.worker import CompileWorker
from appliance.protocol.plan import Grammar, PrerequisiteError


class _Library(NamedTuple):
    """xgrammar, and the model's vocabulary in the forms that it and the matchers need."""

    xgrammar: Any
    tokenizer_info: Any
    token_bytes: list[bytes]


class GrammarStore:
    """An LRU cache of compiled grammars, limited by their size in bytes.

    Whoever holds a grammar's future keeps that grammar alive, evicted or not.
    """

    def __init__(self, config: GrammarConfig) -> None:
        self.bytes = 0
        self._config = config
        self._worker = CompileWorker(config)
        # More than one tenant may use, so that a tenant's slow grammars delay only its own.
        num_threads = min(max((os.cpu_count() or 1) // 2, 4), 16)
        self._threads = ThreadPoolExecutor(num_threads, thread_name_prefix="grammars")
        self._lock = threading.Lock()
        self._futures: dict[str, Future[Grammar]] = {}  # By structural tag.
        self._sizes: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._budgets: defaultdict[str, MaskTimeBudget] = defaultdict(MaskTimeBudget)
        self._library_lock = threading.Lock()
        self._library: _Library | None = None

    def fetch(self, tag: str) -> Future[Grammar]:
        """The future of a structural tag's grammar, which starts to compile if it is not cached."""
        with self._lock:
            if tag in self._sizes:
                self._sizes.move_to_end(tag)
            elif tag not in self._futures:
                self._futures[tag] = self._threads.submit(self._compile, tag)
            return self._futures[tag]

    def _compile(self, tag: str) -> Grammar:
        try:
            serialized = self._worker.compile(tag)
            library = self._load_library()
            compiled = library.xgrammar.CompiledGrammar.deserialize_json(
                serialized, library.tokenizer_info
            )
        except Exception as error:  # Whatever it is, it must end only the requests that wait.
            with self._lock:
                del self._futures[tag]
            if isinstance(error, PrerequisiteError):
                raise
            raise PrerequisiteError(f"the grammar cannot be loaded: {first_line(error)}") from None
        self._charge_and_evict(tag, compiled.memory_size_bytes + len(tag))
        return CompiledGrammar(
            matcher_class=library.xgrammar.GrammarMatcher,
            compiled=compiled,
            token_bytes=library.token_bytes,
            budgets=self._budgets,
        )

    def _charge_and_evict(self, tag: str, num_bytes: int) -> None:
        with self._lock:
            self._sizes[tag] = num_bytes
            self.bytes += num_bytes
            while self.bytes > self._config.cache_bytes:
                oldest, freed_bytes = self._sizes.popitem(last=False)
                del self._futures[oldest]
                self.bytes -= freed_bytes

    def _load_library(self) -> _Library:
        with self._library_lock:
            if not self._library:
                xgrammar = load_xgrammar()
                tokenizer_info = read_vocabulary(xgrammar, self._config.vocabulary_file)
                self._library = _Library(xgrammar, tokenizer_info, tokenizer_info.decoded_vocab)
            return self._library
