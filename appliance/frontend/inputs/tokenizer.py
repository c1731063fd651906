"""From prompts and conversations to token ids."""

import inspect
import secrets
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import regex
from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer
from transformers import AutoTokenizer

from appliance.config.errors import StartError, first_line
from appliance.config.frontend import TextConfig
from appliance.config.media import Modality
from appliance.frontend.inputs import limits
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.web.errors import ApiError, invalid

TOO_LONG = "context_length_exceeded"  # The code of an error.
_PIECE_CHARACTERS = 32 << 10  # A tokenizer needs hundreds of bytes for each token in work.
_BATCH_CHARACTERS = 256 << 10
_SEAM_TOKENS = 16  # A cut in a text changes fewer tokens than this.
_RESERVED = frozenset(["messages", "conversations", "raise_exception", "strftime_now"])
_TEMPLATE_ERRORS = TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError


class Segments(NamedTuple):
    """The tokens of a text, or of a query and a text."""

    ids: list[int]
    second_start: int
    is_truncated: bool


class TextEncoder:
    """Safe to call from several threads. Encoding releases the interpreter's lock."""

    def __init__(self, config: TextConfig, context_length: int = 0) -> None:
        self._config = config
        self.max_characters = max(limits.MAX_TEXT_CHARACTERS, 16 * context_length)
        self.max_tokens = max(limits.MAX_TEXT_TOKENS, 2 * context_length)
        try:
            self._source: Any = AutoTokenizer.from_pretrained(
                config.folder, trust_remote_code=config.trust_remote_code
            )
            self._backend: Tokenizer = self._source.backend_tokenizer
        except Exception as error:  # Loaders raise whatever their parsers do.
            raise StartError(
                f"cannot load a tokenizer from {config.folder} ({first_line(error)}): "
                "pass --tokenizer-path, or --skip-tokenizer-init"
            ) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._cutting: dict[int, Tokenizer] = {}  # Copies, by the length that they cut to.
        pieces = self._backend.get_vocab()
        self._backend.add_special_tokens([*config.placeholders.values()])  # If they are not yet.
        self.placeholders: dict[Modality, int] = {
            kind: self.encode([text], add_special=False)[0][-1]
            for kind, text in config.placeholders.items()
        }
        # Stands for a medium inside a message's text. No caller can know it.
        self._stand_in = secrets.token_hex(16)
        self.vocabulary = Vocabulary(self._backend)
        self.size = max(pieces.values()) + 1
        self.longest_token = max(map(len, pieces))
        self.end_id: int | None = self._source.eos_token_id
        self.start_id: int | None = self._source.bos_token_id
        self._specials = {self.vocabulary.label(i): i for i in self.vocabulary.special_ids}
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._special = regex.compile(f"({'|'.join(map(regex.escape, longest_first)) or '(?!)'})")
        self._reserved = _RESERVED | {
            *inspect.signature(self._source.apply_chat_template).parameters,
            *self._source.special_tokens_map,
        }

    @property
    def templates(self) -> dict[str, str | None]:
        """The chat templates that came with the tokenizer, by name."""
        templates = self._source.chat_template
        return templates if isinstance(templates, dict) else {"default": templates}

    def stand_in(self, modality: Modality) -> str:
        return f"{self._stand_in}{modality}{self._stand_in}"

    def takes_parts(self, template: str, placeholders: dict[Modality, str]) -> bool:
        modality, placeholder = next(iter(placeholders.items()))
        message = {"role": "user", "content": self._parts(self.stand_in(modality))}
        try:
            return placeholder in self._source.apply_chat_template(
                [message], chat_template=template, tokenize=False
            )
        except _TEMPLATE_ERRORS:
            return False

    def id_of(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token

    def leading(self, text: str, tokens: int) -> str:
        """A start of the text that has more than `tokens` tokens, or else the whole text."""
        return _leading(self._backend, text, tokens, self.max_characters)

    def check_characters(self, field: str, count: int) -> None:
        if count > self.max_characters:
            message = f"{field}: more characters than the limit of {self.max_characters:,}"
            raise ApiError(400, f"{message}: shorten it", field, TOO_LONG)

    def encode(
        self, texts: list[str], add_special: bool = True, field: str = "prompt"
    ) -> list[list[int]]:
        for text in texts:
            self._check_size(field, text, self._backend)
        return [one.ids for one in _encodings(field, self._backend, texts, add_special)]

    def encode_segments(
        self, field: str, texts: list[str], query: str | None, cut: int | None
    ) -> list[Segments]:
        """The ids of each text, after the query if there is one. A cut keeps the markers."""
        if cut:
            texts = [self.leading(text, cut) for text in texts]
            query = query and self.leading(query, cut)
        for text in [*texts, query or ""]:
            self._check_size(field, text, self._backend)
        inputs: list[Any] = texts if query is None else [(query, text) for text in texts]
        if cut and cut not in self._cutting:
            cutting = Tokenizer.from_str(self._backend.to_str())
            cutting.enable_truncation(cut)
            self._cutting[cut] = cutting
        encodings = _encodings(field, self._cutting[cut] if cut else self._backend, inputs, True)
        return [
            Segments(one.ids, [*one.type_ids, 1].index(1), bool(one.overflowing))
            for one in encodings
        ]

    def decode(self, lists: list[list[int]], skip_special: bool) -> list[str]:
        texts: list[str] = self._backend.decode_batch(lists, skip_special_tokens=skip_special)
        return texts

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any],
        variables: dict[str, Any],
        continue_last: bool,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """The template's own ids, except that special tokens typed by the caller stay text."""
        if reserved := sorted(self._reserved & variables.keys()):
            raise invalid("chat_template_kwargs", f"{reserved[0]!r} is not for a request to set")
        variables = variables | {"tools": tools} if tools else variables
        marker, disguised = secrets.token_hex(8), False
        characters = 0

        def disguise(match: regex.Match[str]) -> str:
            nonlocal disguised
            disguised = True
            return f"{marker}{self._specials[match[0]]}{marker}"

        def disguise_all(text: str) -> str:
            nonlocal characters
            characters += len(text)
            self.check_characters("messages", characters)
            return str(self._special.sub(disguise, text, concurrent=_is_long(text)))

        if not self._config.allow_special_tokens:
            messages, variables = _map_text([messages, variables], disguise_all)
        prompt = self._render(messages, variables, continue_last, add_generation_prompt)
        if not disguised:
            return self.encode([prompt], add_special=False, field="messages")[0]

        # Text and the template's own specials, in turn.
        parts = self._special.split(prompt, concurrent=_is_long(prompt))
        hidden = regex.compile(rf"{marker}(\d+){marker}")
        texts = [hidden.sub(lambda m: self.vocabulary.label(int(m[1])), t) for t in parts[::2]]
        self._check_size("messages", "".join(texts), self._plain)
        first, *rest = _encodings("messages", self._plain, texts, False)
        ids: list[int] = first.ids
        for special, encoding in zip(parts[1::2], rest, strict=True):
            ids += [self._specials[special], *encoding.ids]
        return ids

    def _check_size(self, field: str, text: str, tokenizer: Tokenizer) -> None:
        """Refuses a text that would take too much memory to tokenize in one piece."""
        self.check_characters(field, len(text))
        if len(_leading(tokenizer, text, self.max_tokens, self.max_characters)) < len(text):
            message = f"{field}: more tokens than the limit of {self.max_tokens:,}: shorten it"
            raise ApiError(400, message, field, TOO_LONG)

    @cached_property
    def _plain(self) -> Tokenizer:
        """A copy that spells special tokens out."""
        plain = Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain

    def _parts(self, content: str) -> list[dict[str, str]]:
        pieces = enumerate(content.split(self._stand_in))  # Text and modalities, in turn.
        parts = [{"type": p, p: ""} if i % 2 else {"type": "text", "text": p} for i, p in pieces]
        return [part for part in parts if part.get("text") != ""] or parts

    def _with_media(self, content: str) -> str | list[dict[str, str]]:
        if self._config.wants_content_parts:
            return self._parts(content)
        for modality, placeholder in self._config.placeholders.items():
            content = content.replace(self.stand_in(modality), f"{placeholder}\n")
        return content

    def _render(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        continue_last: bool,
        add_generation_prompt: bool,
    ) -> str:
        template = (
            self._config.tool_template if "tools" in variables else self._config.chat_template
        )
        if not template:
            raise invalid(
                "messages",
                "this model has no chat template: use /v1/completions, "
                "or start with --chat-template",
            )
        if "developer" not in template:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if self._config.placeholders:
            messages = [m | {"content": self._with_media(m["content"])} for m in messages]
        try:
            prompt: str = self._source.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt and not continue_last,
                continue_final_message=continue_last,
                **variables,
            )
        except _TEMPLATE_ERRORS as error:
            raise invalid(
                "messages", f"the chat template refuses them: {first_line(error)}"
            ) from None
        return prompt


def _is_long(text: str) -> bool:
    return len(text) > _PIECE_CHARACTERS


def _leading(tokenizer: Tokenizer, text: str, tokens: int, max_characters: int) -> str:
    """The first pieces of a text that have more than `tokens` tokens, or else the whole text."""
    piece = min(max(4 * tokens, 1024), _PIECE_CHARACTERS)
    if len(text) <= piece or len(text.encode()) <= tokens:
        return text
    count = 0
    for start in range(0, min(len(text), max_characters), piece):
        end = start + piece
        (encoding,) = tokenizer.encode_batch_fast([text[start:end]], add_special_tokens=False)
        count += len(encoding) - _SEAM_TOKENS
        if count > tokens:
            return text[:end]
    return text


def _encodings(
    field: str, tokenizer: Tokenizer, inputs: list[Any], add_special: bool
) -> Iterator[Encoding]:
    """The encodings of texts or pairs, made in batches, so that few are in memory at once."""
    total = 0
    for batch in _batches(inputs):
        for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=add_special):
            total += len(encoding)
            if total > limits.MAX_CALL_TOKENS:
                limit = f"the limit of {limits.MAX_CALL_TOKENS:,}"
                raise invalid(field, f"more tokens in all than {limit}: send fewer at once")
            yield encoding


def _batches(inputs: list[Any]) -> Iterator[list[Any]]:
    batch, characters = [], 0
    for one in inputs:
        batch.append(one)
        characters += len(one) if isinstance(one, str) else sum(map(len, one))
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _map_text(item, change) for key, item in value.items()}
    return value
