"""What is never sent, whatever the user asks for."""

import re
from collections.abc import Container

_CLUTTER = frozenset({"__pycache__", "__pypackages__", "node_modules", "site-packages", "dist-packages"})
_KEY_FILES = frozenset({"id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"})
_NAMES = _CLUTTER | _KEY_FILES
_SUFFIXES = (
    ".egg-info",
    ".dist-info",
    ".pyc",
    ".pyo",
    ".key",
    ".p12",
    ".pfx",
    ".p8",
    ".jks",
    ".keystore",
    ".ppk",
)

# A key's first line, any headers, then its body. Between them may be what JSON, YAML or Python put there.
_KEY_BLOCK = (
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
    rb"""(?:[\s"'+,#]|\\+[rn]|\\\s|b["']|[A-Za-z-]+: [^\n\\]{1,80}(?=[\n\\])){0,200}[A-Za-z0-9+/]{40}"""
)
_JSON_SECRETS = (
    (b'"tls"', b"PRIVATE KEY"),
    (b'"service_account"', b'"private_key"'),
    (b'"authorized_user"', b'"refresh_token"'),
)


def is_excluded(name: str) -> bool:
    """Whether a file or folder is ruled out by its name alone."""
    if name[0] == "." or name in _NAMES or name.endswith(_SUFFIXES):
        return True
    # Messages cannot carry a name that is not UTF-8, which Python decodes to surrogates.
    return not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name)


def is_environment(names: Container[str]) -> bool:
    """Whether a folder with these entries is a virtual environment or one of conda's."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def is_secret(path: str, data: bytes) -> bool:
    if b"PRIVATE KEY" in data and re.search(_KEY_BLOCK, data):
        return True
    if path.endswith(".py"):
        return False
    if path.endswith(".pem"):
        # Packages bundle public certificates under the same suffix.
        return b"PRIVATE" in data or not (b"BEGIN CERTIFICATE" in data or b"PUBLIC KEY" in data)
    is_json = data[:100].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return is_json and any(first in data and second in data for first, second in _JSON_SECRETS)
