"""Whose request this is. A tenant is named after its API key in a way that gives nothing of the key away."""

import hmac
from collections.abc import Collection, Mapping, Sequence

from pagejax.runtime.server.errors import ApiError
from pagejax.runtime.server.options import ServerOptions


def identify(headers: Mapping[str, str], options: ServerOptions) -> str | None:
    """The sender's tenant. If the server has keys, one of them is required."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    texts = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    given = [text.encode("latin-1") for text in texts if text]
    if not options.api_keys:  # whatever is in front of the server has checked them
        return f"client-{hmac.digest(options.tenant_salt, given[0], 'sha256')[:6].hex()}" if given else None
    for key in given:
        for name, known in zip(_names(options.api_keys), options.api_keys, strict=True):
            if hmac.compare_digest(key, known.encode()):
                return name
    raise ApiError(401, "Send the server's API key in the header `Authorization: Bearer KEY` or `x-api-key`.")


def check_weighted(tenants: Collection[str], keys: Sequence[str]) -> None:
    """Its message shows no name, since a wrong one is likely to be a key."""
    if not set(tenants) <= set(_names(keys)):
        raise ValueError(
            "--tenant_weights names a tenant that this server does not have. Name each by the place of its "
            "key in --api_key, as key-1, key-2 and so on, and never by the key itself. "
            f"The server has {len(keys)} key(s)."
        )
    if tenants and len(set(keys)) < len(keys):
        raise ValueError("--api_key has one key twice, so --tenant_weights cannot tell whose it is.")


def _names(keys: Sequence[str]) -> list[str]:
    return [f"key-{number}" for number in range(1, len(keys) + 1)]
