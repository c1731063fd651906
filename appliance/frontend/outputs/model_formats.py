"""How the served model marks its thoughts and tool calls, in terms of its own tokens."""

from appliance.config.frontend import TextConfig
from appliance.config.model import ModelInfo
from appliance.frontend.outputs.parsers.formats import (
    HARMONY,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
    markers,
)
from appliance.frontend.outputs.parsers.message import ParserConfig, ReasoningStart
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.request import GrammarVocabulary

_TAIL_TOKENS = 48  # Enough for a marker that is spelt in bytes.


class ModelFormats:
    def __init__(self, config: TextConfig, model: ModelInfo, vocabulary: Vocabulary) -> None:
        self.tool_format: ToolFormat = TOOL_FORMATS[config.tool_format]
        self.reasoning_format: ReasoningFormat | None = REASONING_FORMATS.get(
            config.reasoning_format or ""
        )
        if ParserConfig(self.reasoning_format, tool_format=self.tool_format).has_channels:
            self.reasoning_format = HARMONY
        self._model = model
        self._vocabulary = vocabulary
        spelt = markers(self.tool_format) + (
            markers(self.reasoning_format) if self.reasoning_format else ""
        )
        # Special tokens that parsers must see, and grammars may use.
        self.marker_ids = frozenset(
            token for token in vocabulary.special_ids if vocabulary.label(token) in spelt
        )
        self.textless_ids = (vocabulary.special_ids - self.marker_ids) | model.end_ids

    def start_after(self, prompt: list[int]) -> ReasoningStart | None:
        """None if the prompt's end does not say."""
        if not self.reasoning_format:
            return "after"
        tail = b"".join(map(self._vocabulary.bytes_of, prompt[-_TAIL_TOKENS:]))
        ending = tail.decode(errors="replace").rstrip()
        if ending.endswith(self.reasoning_format.opening):
            return "inside"
        return (
            "after"
            if ending.endswith(self.reasoning_format.answer or self.reasoning_format.closing)
            else None
        )

    def start_within(self, begun: str) -> ReasoningStart:
        """For a reply that goes on from this text."""
        if not self.reasoning_format or self.reasoning_format.closing in begun:
            return "after"
        is_open = self.reasoning_format.starts_inside or begun.lstrip().startswith(
            self.reasoning_format.opening
        )
        return "inside" if is_open else "after"

    def grammar_vocabulary(self) -> GrammarVocabulary:
        vocabulary, end_ids, unusable = self._vocabulary, self._model.end_ids, self.textless_ids
        count = self._model.sampled_ids
        tokens = [b"" if i in unusable else vocabulary.bytes_of(i) for i in range(count)]
        return GrammarVocabulary(tokens, sorted(i for i in end_ids if i < count))
