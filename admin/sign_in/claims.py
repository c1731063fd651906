"""Verifies an ID token, and reads a person from its claims."""

from typing import Any

from authlib.oidc.core import CodeIDToken
from joserfc import jwt
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from admin.people.models import Identity

# Only signatures by a private key count: never `none`, nor an HMAC.
_ALGORITHMS = frozenset(
    [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
)
_CLOCK_SKEW_SECONDS = 60
_MAX_NAME_LENGTH = 256


def verify_id_token(
    id_token: str,
    jwks: Any,
    *,
    algorithms: list[str],
    issuer: str,
    client_id: str,
    nonce: str,
    access_token: str,
) -> dict[str, Any]:
    """The claims of a token that is signed, current, and meant for this client and attempt."""
    allowed = sorted(_ALGORITHMS.intersection(algorithms)) or ["RS256"]
    registry = JWSRegistry(algorithms=allowed, strict_check_header=False)
    token = jwt.decode(id_token, KeySet.import_key_set(jwks), registry=registry)
    claims = CodeIDToken(
        token.claims,
        token.header,
        options={
            "iss": {"essential": True, "value": issuer},
            "aud": {"essential": True, "value": client_id},
            "exp": {"essential": True},
        },
        params={"client_id": client_id, "nonce": nonce, "access_token": access_token},
    )
    claims.validate(leeway=_CLOCK_SKEW_SECONDS)
    return dict(claims)


def identity_of(claims: dict[str, Any], groups_claim: str) -> Identity:
    """The person whom the claims describe. Raises `ValueError` if their groups cannot be told."""
    if not _is_name(claims["sub"]):
        raise ValueError("the subject is not one line of printable text")
    # Taking this for no groups would revoke the person's keys.
    if claims.get(groups_claim) is None and groups_claim in claims.get("_claim_names", ()):
        raise ValueError(f"the claim {groups_claim} is only referred to: send fewer groups")
    groups = claims.get(groups_claim) or []
    if isinstance(groups, str):  # Some providers send a single group bare.
        groups = [groups]
    if not isinstance(groups, list) or not all(isinstance(group, str) for group in groups):
        raise ValueError(f"the claim {groups_claim} is not a list of names")
    names = (claims.get(claim) for claim in ("email", "preferred_username"))
    name = next(filter(_is_name, names), None) or claims["sub"]
    return Identity(subject=claims["sub"], name=name, groups=sorted(set(groups)))


def _is_name(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return bool(value.strip()) and value.isprintable() and len(value) <= _MAX_NAME_LENGTH
