"""Who may spend the wallet: a program on this machine that has the token."""

import hmac
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from piecework.gateway.problems import Problem
from piecework.protocol.errors import InvalidInput
from piecework.runtime.files import write_atomically

TOKEN_VARIABLE = "PIECEWORK_GATEWAY_TOKEN"
TOKEN_FILE = "token"
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)


def find_token(folder: Path) -> tuple[str, Path | None]:
    """The token, and the file that keeps it unless it comes from the environment."""
    if given := os.environ.get(TOKEN_VARIABLE, "").strip():
        return _checked(given, TOKEN_VARIABLE), None
    path = folder / TOKEN_FILE
    if not path.exists():
        write_atomically(path, f"pw-{secrets.token_urlsafe(32)}\n")
    return _checked(path.read_text("utf-8-sig", errors="replace").strip(), str(path)), path


def admit(headers: Mapping[str, str], token: str) -> None:
    # A page names its origin when it calls another, and a rebound name shows in the host.
    if "origin" in headers or not _LOOPBACK.fullmatch(headers.get("host", "")):
        message = "The gateway serves programs that call it as 127.0.0.1, and no web page."
        raise Problem(403, "forbidden_origin", message)
    scheme, _, offered = headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(offered.strip().encode(), token.encode())
    if not (matches and scheme.lower() == "bearer"):
        message = (
            f"The API key is not this gateway's token. Use {TOKEN_VARIABLE}, or the one that "
            "`piecework gateway` showed when it started."
        )
        raise Problem(401, "invalid_api_key", message)


def _checked(token: str, source: str) -> str:
    if not re.fullmatch("[!-~]+", token):
        raise InvalidInput(f"{source} must hold one word of ASCII letters, digits and signs.")
    return token
