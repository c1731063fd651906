"""The bytes that each token stands for."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """The byte that each character of byte-level BPE stands for.

    Printable bytes are written as themselves, and the others from U+0100 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


class Vocabulary:
    """The bytes of each token, from which text is decoded however the tokens were grouped."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self._alphabet = _byte_level_alphabet()
        decoder = tokenizer.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["aĠ"]) == "a "
        self._cache: dict[int, bytes] = {}

    def bytes_of(self, token: int) -> bytes:
        data = self._cache.get(token)
        if data is None:
            data = self._cache[token] = self._look_up(token)
        return data

    def label(self, token: int) -> str:
        """How logprobs name a token. Part of a character is written as OpenAI writes it."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _look_up(self, token: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:  # A padding row of the embedding table.
            return b""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level:
            alphabet = self._alphabet
            return b"".join(bytes([alphabet[c]]) if c in alphabet else c.encode() for c in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        decoder = self._tokenizer.decoder
        # After another piece, since a decoder may strip the space from the first one.
        text: str = decoder.decode(["a", piece])[1:] if decoder else " " + piece
        return text.encode()
