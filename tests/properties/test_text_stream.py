"""The incremental detokenizer and its stop strings, however tokens are grouped."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from appliance.frontend.generation.choice import Choice
from appliance.frontend.inputs.job import Job
from appliance.frontend.outputs.detokenizer import TextOptions, TextStream
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.output import FinishReason, Output
from appliance.protocol.request import Request, Sampling
from tests.support.models import END, TOKENS, byte_level_tokenizer


def sentencepiece_tokenizer():
    pieces = ["<unk>", "▁", "a", "b", "t", "h", "e", "▁t", "he", "▁the"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


BYTE_LEVEL, SENTENCEPIECE = byte_level_tokenizer(), sentencepiece_tokenizer()
FRAGMENTS = st.sampled_from(
    ["a", "b", "ab", " the", "he", " ", "\n", "東", "京", "🙂", "ß", " dog"]
)
TEXT = st.lists(FRAGMENTS, max_size=30).map("".join)
STOPS = st.lists(st.lists(FRAGMENTS, min_size=1, max_size=3).map("".join), max_size=3)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def cut(text, stops, keep):
    """The text up to its first stop string, and that string: the rule, stated on whole text."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end if keep else end - len(stop)], stop
    return text, None


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE], ids=["bytes", "sentencepiece"])
@settings(max_examples=400)
@given(text=TEXT, stops=STOPS, keep=st.booleans(), sizes=st.lists(st.integers(1, 5), min_size=1))
def test_any_grouping_of_tokens_adds_up_to_the_whole_text(tokenizer, text, stops, keep, sizes):
    tokens = encode(tokenizer, text)
    job = Job(Request(0, [1], Sampling(len(tokens))), TextOptions(tuple(sorted(stops)), keep), "")
    choice = Choice(0, job, Vocabulary(tokenizer), None)
    expected, matched = cut(text, stops, keep)
    while not choice.finish_reason:
        size, sizes = sizes[0], sizes[1:] + sizes[:1]
        group, tokens = tokens[:size], tokens[size:]
        choice.add_output(Output(0, group, 0, None if tokens else FinishReason.LENGTH))
        assert expected.startswith(choice.text)  # Nothing is sent that must be taken back.
    assert (choice.text, choice.matched_stop) == (expected, matched)
    assert choice.finish_reason is (FinishReason.STOP if matched else FinishReason.LENGTH)


@settings(max_examples=300)
@given(tokens=st.lists(st.integers(0, TOKENS + 5), max_size=30), skip=st.booleans())
def test_any_tokens_read_as_the_tokenizer_reads_them(tokens, skip):
    stream = TextStream(Vocabulary(BYTE_LEVEL), TextOptions(skip_special=skip))
    for token in tokens:
        stream.push(token)
    stream.close()
    assert stream.text == BYTE_LEVEL.decode(tokens, skip_special_tokens=skip)
    assert stream.offsets == sorted(stream.offsets)


def test_only_what_could_begin_a_stop_string_is_held_back():
    stream = TextStream(Vocabulary(BYTE_LEVEL), TextOptions(("he dog w",)))
    seen = []
    for token in encode(BYTE_LEVEL, " the dog runs"):
        stream.push(token)
        seen.append(stream.text)
    assert seen[:2] == [" t", " t"]
    assert seen[-1] == " the dog runs"


def test_a_stop_string_does_not_end_the_text_before_min_tokens():
    stream = TextStream(Vocabulary(BYTE_LEVEL), TextOptions(("dog",), min_tokens=3))
    for token in encode(BYTE_LEVEL, " dog the the dog"):
        stream.push(token)
    assert (stream.text, stream.matched_stop) == (" dog the the ", "dog")


@pytest.mark.parametrize(("keep", "skip", "text"), [(0, 0, ""), (1, 0, "<|end|>"), (1, 1, "")])
def test_a_stop_token_shows_only_when_kept_and_not_skipped(keep, skip, text):
    stream = TextStream(Vocabulary(BYTE_LEVEL), TextOptions(keep_stop=keep, skip_special=skip))
    stream.push(END, is_stop=True)
    assert stream.text == text
