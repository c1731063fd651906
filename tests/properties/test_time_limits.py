"""Limits on a caller's grammars and patterns count their own CPU time, and not the host's load."""

import json
import time

import msgspec
import pytest

from appliance.config.engine import GrammarConfig
from appliance.frontend.outputs.stop_patterns import StopPatterns
from appliance.grammar.worker import CompileWorker
from appliance.protocol.plan import PrerequisiteError
from appliance.protocol.request import GrammarVocabulary


def delayed_tag(seconds):
    """A tag that reaches its compiling process late, as if the host had no CPU for it."""

    class Delayed(str):
        def encode(self):
            time.sleep(seconds)
            return super().encode()

    form = {"type": "const_string", "value": "a"}
    return Delayed(json.dumps({"type": "structural_tag", "format": form}))


def test_waiting_counts_only_against_the_long_deadline(tmp_path):
    file = tmp_path / "vocabulary"
    file.write_bytes(msgspec.msgpack.encode(GrammarVocabulary([b"a", b""], [1])))
    worker = CompileWorker(GrammarConfig(str(file), seconds=0.1))
    assert worker.compile(delayed_tag(0))
    assert worker.compile(delayed_tag(0.3))
    with pytest.raises(PrerequisiteError, match="too busy to compile it within 3 s") as raised:
        worker.compile(delayed_tag(4))
    assert not raised.value.is_refusal


class InterruptedPattern:
    """A pattern whose first searches time out at once, as when other threads use the CPU."""

    def __init__(self, pattern, timeouts):
        self._pattern, self._timeouts = pattern, timeouts

    def search(self, *args, **options):
        if self._timeouts:
            self._timeouts -= 1
            raise TimeoutError
        return self._pattern.search(*args, **options)


def test_the_time_of_other_threads_does_not_spend_a_stop_pattern():
    patterns = StopPatterns(["b+"])
    patterns._patterns = [InterruptedPattern(patterns._patterns[0], timeouts=3)]
    assert (patterns.search("abba", 0), patterns.is_out_of_time) == ((1, [(1, 3)]), False)
