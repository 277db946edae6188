"""Escaping of untrusted text, so that a terminal does not read it as control sequences."""

import unicodedata

# Embeddings, overrides and isolates, which make text read in another order than it is stored.
_DIRECTION_CONTROLS = {*range(0x202A, 0x202F), *range(0x2066, 0x206A)}


def safe(text: str, *, keep: str = "\n\t") -> str:
    """Return `text` with each control character that is not in `keep` escaped."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if _is_control(c) and c not in keep else c for c in text)


def _is_control(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cs") or ord(character) in _DIRECTION_CONTROLS
