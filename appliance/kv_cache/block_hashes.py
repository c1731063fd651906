"""Names for pages that hold beyond this process."""

from array import array
from hashlib import blake2b

from msgspec.msgpack import encode

from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.request import Identity


class BlockHashes:
    """The digests of one sequence's full pages. Each covers all tokens before it."""

    def __init__(self, basis: str, identity: Identity, media_hashes: dict[int, int]) -> None:
        """`basis` stands for the weights and for the KV's format."""
        self.basis = basis
        self.identity = identity
        self._media_hashes = media_hashes
        self._root = _digest(encode((basis, identity)))
        self._digests: list[bytes] = []

    def of(self, tokens: list[int], pages: int) -> list[bytes]:
        digests = self._digests
        for start in range(len(digests) * PAGE_SIZE, pages * PAGE_SIZE, PAGE_SIZE):
            data = array("i", tokens[start : start + PAGE_SIZE]).tobytes()
            if media_hashes := [
                item for item in self._media_hashes.items() if 0 <= item[0] - start < PAGE_SIZE
            ]:
                data += str(media_hashes).encode()
            digests.append(_digest((digests[-1] if digests else self._root) + data))
        return digests[:pages]


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=24).digest()
