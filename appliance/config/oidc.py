"""Checks the flags of sign-in against one another, and builds its config."""

from appliance.config.admin import OidcConfig
from appliance.config.errors import StartError
from appliance.config.flag_names import flag
from appliance.config.settings import Settings


def oidc_config(settings: Settings) -> OidcConfig | None:
    """The config of sign-in, or None if that is off. Raises `StartError` if it is half set up."""
    if settings.oidc_issuer is None:
        for name in "oidc_client_id", "oidc_client_secret", "oidc_admin_group":
            if getattr(settings, name):
                raise StartError(f"{flag(name)} needs a valid --oidc-issuer")
        return None
    if settings.oidc_client_id is None:
        raise StartError("--oidc-issuer needs --oidc-client-id")
    secret = settings.oidc_client_secret
    return OidcConfig(
        issuer=settings.oidc_issuer,
        client_id=settings.oidc_client_id,
        client_secret=secret.get_secret_value() if secret else None,
        admin_group=settings.oidc_admin_group,
        groups_claim=settings.oidc_groups_claim,
        scopes=" ".join(settings.oidc_scopes).split(),
        session_seconds=settings.oidc_session_ttl,
        key_seconds=settings.oidc_key_ttl,
    )
