"""What a decode worker and a prefill worker say to each other, over one connection a request."""

import hmac
from hashlib import sha256

from msgspec import Struct
from msgspec.msgpack import encode

from appliance.protocol.request import Request

MOST_BYTES = 1 << 20  # Of a message.


class Challenge(Struct, frozen=True, tag=True):
    nonce: bytes


class Want(Struct, frozen=True, tag=True):
    proof: bytes
    nonce: bytes
    room: int
    prompt: bytes  # A digest. Who knows it could compute the pages too.
    kv_format: str
    weights: str
    first: int
    count: int


class Wait(Struct, frozen=True, tag=True):
    """Each second, until the pages are there."""

    has_come: bool  # The request has reached the prefill worker.


class Redirect(Struct, frozen=True, tag=True):
    """The room is another replica's, which listens so many ports further."""

    proof: bytes
    offset: int


class Refusal(Struct, frozen=True, tag=True):
    reason: str


class Pages(Struct, frozen=True, tag=True):
    """Their bytes follow. There may be fewer than were wanted: the rest is computed again."""

    proof: bytes
    group_masks: list[int]  # Of each page: the cache groups that have their part.
    cached_tokens: int


class Done(Struct, frozen=True, tag=True):
    pass


ToPrefill = Want | Done
ToDecode = Challenge | Wait | Redirect | Refusal | Pages


def proof(secret: str, role: str, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), role.encode() + nonce, "sha256")


def prompt_digest(request: Request) -> bytes:
    """Without the tenant, whose name may differ between appliances."""
    identity, media = request.identity, [item.digest for item in request.media]
    return sha256(encode((identity.salt, identity.adapter, media, request.prompt))).digest()
