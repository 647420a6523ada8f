"""Kubernetes names for anything that users name. Changing a rule here replaces deployed objects."""

import hashlib
import re

# Leaves a Deployment's pods room for their two suffixes, and a Secret for Pulumi's.
_LONGEST = 47
_DIGEST_LENGTH = 8


def object_name(*parts: str, role: str = "") -> str:
    """A DNS label that is stable, and distinct for distinct parts.

    Plain parts are only joined. Where joining or cleaning would lose something, a digest tells
    the results apart: ("a-b", "c") from ("a", "b-c"), or "my_model" from "my.model".
    """
    suffix = f"-{role}" if role else ""
    joined = "-".join(parts)
    is_plain = all(re.fullmatch("[a-z0-9]+", part) for part in parts) and joined[0].isalpha()
    # A last part that could be a digest gets one too, or it could spell another name's result.
    could_be_digest = re.fullmatch(f"[0-9a-f]{{{_DIGEST_LENGTH}}}", parts[-1])
    if is_plain and not could_be_digest and len(joined + suffix) <= _LONGEST:
        return joined + suffix
    readable = re.sub("[^a-z0-9]+", "-", joined.lower()).strip("-")
    if not readable[:1].isalpha():
        readable = f"d{readable}"
    room = _LONGEST - len(suffix) - _DIGEST_LENGTH - 1
    if len(readable) > room:
        # Long names tend to share their start, so keep both ends.
        readable = f"{readable[: room // 3].rstrip('-')}-{readable[room // 3 + 1 - room :].lstrip('-')}"
    return f"{readable}-{_digest(parts)}{suffix}"


def label_value(name: str) -> str:
    """The name itself wherever Kubernetes allows it as a label, so that selectors are easy to type."""
    is_valid = re.fullmatch(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?", name)
    return name if is_valid else object_name(name)


def _digest(parts: tuple[str, ...]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:_DIGEST_LENGTH]
