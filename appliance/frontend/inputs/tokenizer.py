"""The tokenizer: from prompts and conversations to token ids, within limits on their size."""

import secrets
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import regex
from tokenizers import Encoding, Tokenizer
from transformers import AutoTokenizer

from appliance.config.errors import StartError, first_line
from appliance.config.frontend import TextConfig
from appliance.config.media import Modality
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.chat_template import ChatTemplateRenderer
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.web.errors import invalid, too_long

_PIECE_CHARACTERS = 32 << 10  # A tokenizer needs hundreds of bytes for each token in work.
_BATCH_CHARACTERS = 256 << 10
_BOUNDARY_TOKENS = 16  # A cut in a text changes fewer tokens than this.


class Segments(NamedTuple):
    """The tokens of a text, or of a query and a text."""

    ids: list[int]
    second_start: int
    is_truncated: bool


class TextEncoder:
    """A model's tokenizer. It is safe to call from several threads, and encoding frees the GIL."""

    def __init__(self, config: TextConfig, context_length: int = 0) -> None:
        self._config = config
        self.max_characters = max(limits.MAX_TEXT_CHARACTERS, 16 * context_length)
        self.max_tokens = max(limits.MAX_TEXT_TOKENS, 2 * context_length)
        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(
                config.folder, trust_remote_code=config.trust_remote_code
            )
            self._backend: Tokenizer = tokenizer.backend_tokenizer
        except Exception as error:  # Loaders raise whatever their parsers do.
            raise StartError(
                f"cannot load a tokenizer from {config.folder} ({first_line(error)}): "
                "pass --tokenizer-path, or --skip-tokenizer-init"
            ) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        pieces = self._backend.get_vocab()
        self._backend.add_special_tokens([*config.placeholders.values()])  # If they are not yet.
        self.placeholders: dict[Modality, int] = {
            modality: self.encode([text], add_special=False)[0][-1]
            for modality, text in config.placeholders.items()
        }
        self.chat_template = ChatTemplateRenderer(tokenizer, config)
        self.vocabulary = Vocabulary(self._backend)
        self.size = max(pieces.values()) + 1
        self.longest_token = max(map(len, pieces))  # In characters.
        self.end_id: int | None = tokenizer.eos_token_id
        self.start_id: int | None = tokenizer.bos_token_id
        self._special_ids = {self.vocabulary.label(i): i for i in self.vocabulary.special_ids}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        alternatives = "|".join(map(regex.escape, longest_first)) or "(?!)"  # Or match nothing.
        self._special_pattern = regex.compile(f"({alternatives})")

    def id_of(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token

    def pieces_of(self, ids: list[int]) -> list[str]:
        """The tokens as the vocabulary spells them."""
        return [self._backend.id_to_token(token) or "" for token in ids]

    def leading(self, text: str, num_tokens: int) -> str:
        """A start of the text that has more than `num_tokens` tokens, or else the whole text."""
        return _leading(self._backend, text, num_tokens, self.max_characters)

    def cut(self, field: str, text: str, num_tokens: int) -> str:
        """The part of a text that its first `num_tokens` tokens stand for."""
        start = self.leading(text, num_tokens)
        self._check_size(field, start, self._backend)
        (encoding,) = self._backend.encode_batch([start], add_special_tokens=False)
        if len(encoding) <= num_tokens:
            return text
        (_, last_end), (next_start, _) = encoding.offsets[num_tokens - 1 : num_tokens + 1]
        return start[: min(last_end, next_start)]  # Two tokens may share a character.

    def check_characters(self, field: str, count: int) -> None:
        if count > self.max_characters:
            message = f"{field}: more characters than the limit of {self.max_characters:,}"
            raise too_long(field, f"{message}: shorten it")

    def encode(
        self, texts: list[str], add_special: bool = True, field: str = "prompt"
    ) -> list[list[int]]:
        for text in texts:
            self._check_size(field, text, self._backend)
        return [encoding.ids for encoding in _encodings(field, self._backend, texts, add_special)]

    def encode_as_text(self, field: str, texts: list[str]) -> list[list[int]]:
        """The ids of a caller's texts for a prompt of ours, in which special tokens are text."""
        tokenizer = self._backend if self._config.allow_special_tokens else self._plain
        for text in texts:
            self._check_size(field, text, tokenizer)
        return [each.ids for each in _encodings(field, tokenizer, texts, add_special=False)]

    def encode_segments(
        self, field: str, texts: list[str], query: str | None, truncate_to: int | None
    ) -> list[Segments]:
        """The ids of each text, after the query if there is one. Truncation keeps the markers."""
        if truncate_to and truncate_to <= self._backend.num_special_tokens_to_add(
            query is not None
        ):
            raise invalid("truncate_prompt_tokens", "it leaves no room beside the special tokens")
        if truncate_to:
            texts = [self.leading(text, truncate_to) for text in texts]
            if query:
                query = self.leading(query, truncate_to)
        for text in [*texts, query or ""]:
            self._check_size(field, text, self._backend)
        inputs: list[Any] = texts if query is None else [(query, text) for text in texts]
        encodings = _encodings(field, self._backend, inputs, add_special=True, kept=truncate_to)
        return [_segments(encoding, truncate_to) for encoding in encodings]

    def decode(self, lists: list[list[int]], skip_special: bool) -> list[str]:
        texts: list[str] = self._backend.decode_batch(lists, skip_special_tokens=skip_special)
        return texts

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any],
        variables: dict[str, Any],
        *,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """The ids of a rendered conversation, in which special tokens that a caller typed are text.

        Before rendering, each of those is escaped: replaced by its id between two random markers.
        """
        self.chat_template.check_variables(variables)
        if tools:
            variables = variables | {"tools": tools}
        marker = secrets.token_hex(8)
        has_escapes = False
        num_characters = 0

        def escape_token(match: regex.Match[str]) -> str:
            nonlocal has_escapes
            has_escapes = True
            return f"{marker}{self._special_ids[match[0]]}{marker}"

        def escape_text(text: str) -> str:
            nonlocal num_characters
            num_characters += len(text)
            self.check_characters("messages", num_characters)
            return str(self._special_pattern.sub(escape_token, text, concurrent=_is_long(text)))

        if not self._config.allow_special_tokens:
            messages = _map_text(messages, escape_text)
            variables = _map_text(variables, escape_text)
        prompt = self.chat_template.render(
            messages, variables, continue_final_message, add_generation_prompt
        )
        if has_escapes:
            return self._encode_escaped(prompt, marker)
        return self.encode([prompt], add_special=False, field="messages")[0]

    def _encode_escaped(self, prompt: str, marker: str) -> list[int]:
        """Encodes the template's special tokens as themselves, and the escaped ones as text."""
        parts = self._special_pattern.split(prompt, concurrent=_is_long(prompt))
        escaped = regex.compile(rf"{marker}(\d+){marker}")

        def unescape(match: regex.Match[str]) -> str:
            return self.vocabulary.label(int(match[1]))

        texts = [escaped.sub(unescape, text) for text in parts[::2]]
        special_tokens = parts[1::2]
        self._check_size("messages", "".join(texts), self._plain)
        first, *rest = _encodings("messages", self._plain, texts, add_special=False)
        ids: list[int] = first.ids
        for special_token, encoding in zip(special_tokens, rest, strict=True):
            ids += [self._special_ids[special_token], *encoding.ids]
        return ids

    def _check_size(self, field: str, text: str, tokenizer: Tokenizer) -> None:
        """Refuses a text that would take too much memory to tokenize in one piece."""
        self.check_characters(field, len(text))
        if len(_leading(tokenizer, text, self.max_tokens, self.max_characters)) < len(text):
            message = f"{field}: more tokens than the limit of {self.max_tokens:,}: shorten it"
            raise too_long(field, message)

    @cached_property
    def _plain(self) -> Tokenizer:
        """A copy of the tokenizer that encodes special tokens as plain text."""
        plain = Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain


def _is_long(text: str) -> bool:
    return len(text) > _PIECE_CHARACTERS


def _leading(tokenizer: Tokenizer, text: str, num_tokens: int, max_characters: int) -> str:
    """The first pieces of a text that have more than `num_tokens` tokens, or else all of it."""
    piece_length = min(max(4 * num_tokens, 1024), _PIECE_CHARACTERS)
    if len(text) <= piece_length or len(text.encode()) <= num_tokens:
        return text
    count = 0
    for start in range(0, min(len(text), max_characters), piece_length):
        end = start + piece_length
        (encoding,) = tokenizer.encode_batch_fast([text[start:end]], add_special_tokens=False)
        count += len(encoding) - _BOUNDARY_TOKENS
        if count > num_tokens:
            return text[:end]
    return text


def _segments(encoding: Encoding, max_length: int | None) -> Segments:
    """Cuts the longer side first, as `tokenizers` does.

    Its own truncation builds every pair of the pieces that were cut off, which takes gigabytes.
    """
    ids, type_ids = encoding.ids, encoding.type_ids
    if max_length and len(ids) > max_length:
        sides = encoding.sequence_ids  # None stands for a marker.
        room = max_length - sides.count(None)
        shorter, longer = sorted([0, 1], key=sides.count)
        num_shorter = min(sides.count(shorter), room // 2)
        left = {shorter: num_shorter, longer: room - num_shorter, None: max_length}
        is_kept = []
        for side in sides:
            is_kept.append(left[side] > 0)
            left[side] -= 1
        ids, type_ids = [*compress(ids, is_kept)], [*compress(type_ids, is_kept)]
    return Segments(
        ids=ids,
        second_start=[*type_ids, 1].index(1),  # The length, if there is no pair.
        is_truncated=len(ids) < len(encoding),
    )


def _encodings(
    field: str, tokenizer: Tokenizer, inputs: list[Any], add_special: bool, kept: int | None = None
) -> Iterator[Encoding]:
    """The encodings of texts or pairs, made in batches, so that few are in memory at once.

    Of each, at most `kept` tokens count towards the call's limit.
    """
    total = 0
    for batch in _batches(inputs):
        for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=add_special):
            total += min(len(encoding), kept or len(encoding))
            if total > limits.MAX_CALL_TOKENS:
                limit = f"the limit of {limits.MAX_CALL_TOKENS:,}"
                raise invalid(field, f"more tokens in all than {limit}: send fewer at once")
            yield encoding


def _batches(inputs: list[Any]) -> Iterator[list[Any]]:
    batch = []
    characters = 0
    for one in inputs:
        batch.append(one)
        characters += len(one) if isinstance(one, str) else sum(map(len, one))
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with `change` applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _map_text(item, change) for key, item in value.items()}
    return value
