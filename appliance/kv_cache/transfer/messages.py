"""The messages between a decode worker and a prefill worker, on one connection for each request.

The prefill worker opens with a `Challenge`, and the decode worker answers with a `PageRequest`.
Then come any number of `Wait`s, and a `Redirect`, a `Refusal`, or `Pages` and their `Done`.

All but the last two are encoded alike in all releases, so that workers of two releases learn that
their KV differs. That is why some tags and fields have other names on the wire.
"""

import hmac
import secrets
from hashlib import sha256
from typing import Literal

from msgspec import Struct, field
from msgspec.msgpack import encode

from appliance.protocol.request import Request

MAX_MESSAGE_BYTES = 1 << 20
SECRET_DIFFERS = "its --disaggregation-secret is another"
_NONCE_BYTES = 16

Role = Literal["prefill", "decode"]


class Challenge(Struct, frozen=True, tag=True):
    """A nonce, with which the decode worker must prove that it has the secret."""

    nonce: bytes


class PageRequest(Struct, frozen=True, tag="Want", kw_only=True):
    """A decode worker's request for some pages of the prompt in a bootstrap room."""

    proof: bytes
    nonce: bytes  # For the prefill worker's proof.
    bootstrap_room: int = field(name="room")
    prompt_hash: bytes = field(name="prompt")  # Whoever knows it could compute the pages too.
    kv_format: str
    weights_fingerprint: str = field(name="weights")
    first_page: int = field(name="first")
    num_pages: int = field(name="count")


class Wait(Struct, frozen=True, tag=True):
    """A sign of life, at least once a second until the pages are computed."""

    has_request: bool = field(name="has_come")  # The request has reached the prefill worker.


class Redirect(Struct, frozen=True, tag=True):
    """A notice that the bootstrap room is another replica's, which listens on another port."""

    proof: bytes
    port_offset: int = field(name="offset")


class Refusal(Struct, frozen=True, tag=True):
    """The reason why no pages will come."""

    reason: str


class Pages(Struct, frozen=True, tag=True):
    """The header of the pages, whose bytes follow it.

    There may be fewer than were asked for. The decode worker computes the rest itself.
    """

    proof: bytes
    group_masks: list[int]  # Of each page: the cache groups that have their part.
    num_cached_tokens: int


class Done(Struct, frozen=True, tag=True):
    """The decode worker's notice that it has all pages."""


ToPrefill = PageRequest | Done
ToDecode = Challenge | Wait | Redirect | Refusal | Pages


def new_nonce() -> bytes:
    return secrets.token_bytes(_NONCE_BYTES)


def prove(secret: str, role: Role, nonce: bytes) -> bytes:
    """A worker's proof that it has the secret. The role keeps a proof from being sent back."""
    return hmac.digest(secret.encode(), role.encode() + nonce, "sha256")


def is_valid_proof(proof: bytes, secret: str, role: Role, nonce: bytes) -> bool:
    return hmac.compare_digest(proof, prove(secret, role, nonce))


def prompt_hash(request: Request) -> bytes:
    """A hash of all that decides a prompt's KV, but the tenant, whose name may differ by worker."""
    identity = request.identity
    media_hashes = [item.digest for item in request.media]
    return sha256(encode((identity.salt, identity.adapter, media_hashes, request.prompt))).digest()
