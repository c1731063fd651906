"""From prompts and conversations to token ids."""

import inspect
import re
import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from appliance.config.errors import StartError, first_line
from appliance.config.front import TextConfig
from appliance.config.media import Modality
from appliance.frontend.text.vocabulary import Vocabulary
from appliance.web.errors import invalid

_RESERVED = frozenset(["messages", "conversations", "raise_exception", "strftime_now"])
_TEMPLATE_ERRORS = TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError


class TextEncoder:
    """Safe to call from several threads. Encoding releases the interpreter's lock."""

    def __init__(self, config: TextConfig) -> None:
        self._config = config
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
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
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

    def encode(self, texts: list[str], add_special: bool = True) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special)
        return [encoding.ids for encoding in encodings]

    def encode_segments(self, inputs: list[Any], cut: int | None) -> list[tuple[list[int], int]]:
        """Of texts or pairs: ids, and where a second segment begins. A cut keeps the markers."""
        if cut and cut not in self._cutting:
            cutting = Tokenizer.from_str(self._backend.to_str())
            cutting.enable_truncation(cut)
            self._cutting[cut] = cutting
        encodings = (self._cutting[cut] if cut else self._backend).encode_batch_fast(inputs)
        return [(one.ids, [*one.type_ids, 1].index(1)) for one in encodings]

    def decode(self, lists: list[list[int]], skip_special: bool) -> list[str]:
        texts: list[str] = self._backend.decode_batch(lists, skip_special_tokens=skip_special)
        return texts

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any],
        variables: dict[str, Any],
        continue_last: bool,
    ) -> list[int]:
        """The template's own ids, except that special tokens typed by the caller stay text."""
        if reserved := sorted(self._reserved & variables.keys()):
            raise invalid("chat_template_kwargs", f"{reserved[0]!r} is not for a request to set")
        variables = variables | {"tools": tools} if tools else variables
        marker, disguised = secrets.token_hex(8), False

        def disguise(match: re.Match[str]) -> str:
            nonlocal disguised
            disguised = True
            return f"{marker}{self._specials[match[0]]}{marker}"

        if not self._config.allow_special_tokens:
            messages, variables = _map_text(
                [messages, variables], lambda text: self._special.sub(disguise, text)
            )
        prompt = self._render(messages, variables, continue_last)
        if not disguised:
            return self._backend.encode_batch_fast([prompt], add_special_tokens=False)[0].ids

        parts = self._special.split(prompt)  # Text and the template's own specials, in turn.
        hidden = re.compile(rf"{marker}(\d+){marker}")
        texts = [hidden.sub(lambda m: self.vocabulary.label(int(m[1])), t) for t in parts[::2]]
        first, *rest = self._plain.encode_batch_fast(texts, add_special_tokens=False)
        ids: list[int] = first.ids
        for special, encoding in zip(parts[1::2], rest, strict=True):
            ids += [self._specials[special], *encoding.ids]
        return ids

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
        if self._config.takes_parts:
            return self._parts(content)
        for modality, placeholder in self._config.placeholders.items():
            content = content.replace(self.stand_in(modality), f"{placeholder}\n")
        return content

    def _render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], continue_last: bool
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
                add_generation_prompt=not continue_last,
                continue_final_message=continue_last,
                **variables,
            )
        except _TEMPLATE_ERRORS as error:
            raise invalid(
                "messages", f"the chat template refuses them: {first_line(error)}"
            ) from None
        return prompt


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _map_text(item, change) for key, item in value.items()}
    return value
