"""Walks a grammar at random, over a vocabulary of single bytes."""

import json
import random

import numpy as np
import xgrammar

from appliance.grammar.compiler import compile_tag

END = 256
VOCABULARY = xgrammar.TokenizerInfo([bytes([b]) for b in range(256)] + [b""], stop_token_ids=[END])
COMPILER = xgrammar.GrammarCompiler(VOCABULARY, max_threads=1, cache_enabled=False)
# Characters that open and close things are drawn more often, so that walks end, and go wrong.
WEIGHTS = [40 if b == END or chr(b) in '"}],\\<\n' else 1 if b < 128 else 0.1 for b in range(257)]


def compiled(output_grammar):
    """xgrammar's grammar for an `OutputGrammar`."""
    tag = json.dumps({"type": "structural_tag", "format": output_grammar.tag})
    serialized = compile_tag(xgrammar, COMPILER, tag)
    return xgrammar.CompiledGrammar.deserialize_json(serialized, VOCABULARY)


def accepts(grammar, text):
    matcher = xgrammar.GrammarMatcher(grammar)
    return matcher.accept_string(text) and matcher.accept_token(END)


def walk(grammar, seed, phrases=(), limit=1500):
    """A text that the grammar allows, or None if it grew too long. Phrases are tried whole."""
    rng = random.Random(seed)
    matcher = xgrammar.GrammarMatcher(grammar)
    mask = np.zeros((1, 9), np.int32)
    data = bytearray()
    while len(data) < limit:
        if phrases:
            phrase = rng.choice(phrases)
            if matcher.accept_string(phrase):
                data += phrase.encode()
        matcher.fill_next_token_bitmask(mask)
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[:257].nonzero()[0].tolist()
        assert allowed, f"no token can follow {data}"
        (token,) = rng.choices(allowed, [WEIGHTS[token] for token in allowed])
        if token == END:
            return data.decode(errors="replace")
        assert matcher.accept_token(token)
        data.append(token)
    return None
