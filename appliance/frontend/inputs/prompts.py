"""From a request's prompts, as text or as ids, to checked token ids."""

from collections.abc import Sequence
from types import GenericAlias
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.conversation import ChatPromptBuilder
from appliance.frontend.inputs.job import FieldValue
from appliance.frontend.inputs.media.placeholders import ExpandedPrompt, expand_placeholders
from appliance.frontend.inputs.media.processors.base import ProcessedMedia
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.outputs.model_formats import ModelFormats
from appliance.web.errors import invalid, too_long


class PromptProcessor:
    """The served model's tokenizer, chat template and formats, behind the checks of a prompt.

    A method's `field` is the one that its error names, as when there is no tokenizer.
    """

    def __init__(self, config: FrontendConfig) -> None:
        self.hidden_size = config.model.spec.hidden_size
        self._model = config.model
        self._auto_truncate = config.requests.auto_truncate
        token_id = Annotated[int, Meta(ge=0, lt=config.model.spec.vocab_size)]
        self._token_ids_type = GenericAlias(list, token_id)
        self._encoder: TextEncoder | None = None
        self._chat_builder: ChatPromptBuilder | None = None
        if config.text:
            self._encoder = TextEncoder(config.text, config.model.context_length)
            formats = ModelFormats(config.text, config.model, self._encoder.vocabulary)
            self._chat_builder = ChatPromptBuilder(config.text, self._encoder, formats)

    @property
    def bos_id(self) -> int | None:
        return self._encoder.start_id if self._encoder else None

    def encoder(self, field: str) -> TextEncoder:
        if self._encoder is None:
            raise invalid(
                field, "there is no tokenizer (--skip-tokenizer-init): send input_ids to /generate"
            )
        return self._encoder

    def chat_builder(self, field: str) -> ChatPromptBuilder:
        self.check_generates()
        self.encoder(field)
        assert self._chat_builder
        return self._chat_builder

    def formats(self, field: str) -> ModelFormats:
        return self.chat_builder(field).formats

    def tokenize(
        self, field: str, given: Any, add_special: bool = True, must_fit: bool = True
    ) -> list[list[int]]:
        """The ids of each prompt in a field. Ids that the caller gave are not checked yet."""
        prompts = as_batch(field, given)
        if isinstance(prompts[0], list):
            return prompts
        encoder = self.encoder(field)
        if must_fit and self._auto_truncate:
            prompts = [encoder.leading(text, self._model.context_length) for text in prompts]
        elif must_fit:
            self.check_length(field, max(map(len, prompts)))
        return encoder.encode(prompts, add_special, field)

    def expand_media(self, prompt: FieldValue, media: Sequence[ProcessedMedia]) -> ExpandedPrompt:
        """The prompt with each media item's positions in place of its placeholder."""
        if not self._model.media:
            return ExpandedPrompt(prompt.value)
        encoder = self.encoder(prompt.field)
        vocab_size = self._model.spec.vocab_size
        return expand_placeholders(prompt.field, prompt.value, media, encoder, vocab_size)

    def check_length(self, field: str, num_characters: int) -> None:
        """Refuses text that cannot fit the context, without the cost of tokenizing it."""
        context = self._model.context_length
        if num_characters > context * self.encoder(field).longest_token:
            message = f"{num_characters:,} characters cannot fit a context of {context:,} tokens"
            raise too_long(field, f"{field}: {message}: shorten it")

    def check_ids(self, field: str, ids: list[Any]) -> None:
        """Refuses a list that holds anything but ids of the model's vocabulary."""
        size = self._model.spec.vocab_size
        try:
            convert(ids, self._token_ids_type)
        except ValidationError:
            wrong = repr(next(i for i in ids if type(i) is not int or not 0 <= i < size))
            raise invalid(field, f"{wrong[:40]} is not a token id from 0 to {size - 1:,}") from None

    def check_generates(self) -> None:
        """Refuses a request to generate text with a pooling model."""
        if self._model.pooling:
            raise invalid("model", f"it cannot generate text. {self._model.ability}")


def as_batch(field: str, given: Any) -> list[Any]:
    """The prompts of a field that holds text, ids, or a list of either."""
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_batch else [given]
    if len(prompts) > limits.MAX_PROMPTS:
        raise invalid(field, f"{len(prompts):,} prompts, but the limit is {limits.MAX_PROMPTS:,}")
    if set(map(type, prompts)) not in ({str}, {list}):
        raise invalid(field, "give text, token ids, or a list of one of the two")
    if not all(prompts):
        raise invalid(field, "a prompt is empty")
    return prompts
