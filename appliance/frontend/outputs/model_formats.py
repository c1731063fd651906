"""How the served model marks its reasoning and tool calls, in terms of its own tokens."""

from appliance.config.frontend import TextConfig
from appliance.config.model import ModelInfo
from appliance.frontend.outputs.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import ReasoningStart
from appliance.frontend.outputs.parsers.syntax import ToolFormat, markers
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.request import GrammarVocabulary

_TAIL_TOKENS = 48  # Enough for a marker that takes a token for each byte.


class ModelFormats:
    """The model's tool-call and reasoning formats, and the special tokens that they use."""

    def __init__(self, config: TextConfig, model: ModelInfo, vocabulary: Vocabulary) -> None:
        self.tool_format: ToolFormat = TOOL_FORMATS[config.tool_format]
        named = REASONING_FORMATS.get(config.reasoning_format or "")
        self.reasoning_format = self.tool_format.reasoning_format or named
        self._model = model
        self._vocabulary = vocabulary
        marker_text = markers(self.tool_format)
        if self.reasoning_format:
            marker_text += markers(self.reasoning_format)
        # Special tokens that parsers must see, and grammars may use.
        self.marker_ids = frozenset(
            token for token in vocabulary.special_ids if vocabulary.label(token) in marker_text
        )
        self.textless_ids = (vocabulary.special_ids - self.marker_ids) | model.end_ids

    @property
    def starts_inside_reasoning(self) -> bool:
        """Whether the model reasons from its first token, with no opening marker."""
        return self.reasoning_format is not None and self.reasoning_format.starts_inside

    def start_after_prompt(self, prompt: list[int]) -> ReasoningStart | None:
        """Where a reply starts, by a marker at its prompt's end. None if there is no marker."""
        reasoning = self.reasoning_format
        if not reasoning:
            return "after"
        tail = b"".join(map(self._vocabulary.bytes_of, prompt[-_TAIL_TOKENS:]))
        ending = tail.decode(errors="replace").rstrip()
        if ending.endswith(reasoning.opening):
            return "inside"
        return "after" if ending.endswith(reasoning.answer_header or reasoning.closing) else None

    def start_after_text(self, continued_text: str) -> ReasoningStart:
        """Where a reply starts if it continues this text of the assistant's."""
        reasoning = self.reasoning_format
        if not reasoning or reasoning.closing in continued_text:
            return "after"
        is_open = reasoning.starts_inside or continued_text.lstrip().startswith(reasoning.opening)
        return "inside" if is_open else "after"

    def grammar_vocabulary(self) -> GrammarVocabulary:
        """The bytes of each token that a grammar may use, for the engine."""
        num_ids = self._model.sampled_ids
        tokens = [
            b"" if token in self.textless_ids else self._vocabulary.bytes_of(token)
            for token in range(num_ids)
        ]
        end_ids = sorted(token for token in self._model.end_ids if token < num_ids)
        return GrammarVocabulary(tokens, end_ids)
