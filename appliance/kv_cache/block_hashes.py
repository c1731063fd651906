"""Block hashes: names for KV pages that hold beyond this process."""

from array import array
from hashlib import blake2b

from msgspec.msgpack import encode

from appliance.kv_cache.radix_tree import PrefixKey
from appliance.protocol.plan import PAGE_SIZE


class BlockHashes:
    """The hashes of one sequence's full pages. Each covers its page and all tokens before it."""

    def __init__(self, namespace: str, key: PrefixKey) -> None:
        self.namespace = namespace  # Stands for the weights, and for the KV's format.
        self._media_hashes = key.media_hashes
        self._root = _hash(encode((namespace, key.identity)))
        self._hashes: list[bytes] = []

    def up_to(self, tokens: list[int], num_tokens: int) -> list[bytes]:
        """The hashes of the full pages among the first `num_tokens`. Each is computed once."""
        hashes = self._hashes
        num_pages = num_tokens // PAGE_SIZE
        for index in range(len(hashes), num_pages):
            previous = hashes[-1] if hashes else self._root
            hashes.append(_hash(previous + self._content(tokens, index * PAGE_SIZE)))
        return hashes[:num_pages]

    def _content(self, tokens: list[int], start: int) -> bytes:
        stop = start + PAGE_SIZE
        content = array("i", tokens[start:stop]).tobytes()
        if not self._media_hashes:
            return content
        media = [(at, value) for at, value in self._media_hashes.items() if start <= at < stop]
        return content + str(media).encode() if media else content


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=24).digest()
