"""Formats values for people to read."""

import re
import unicodedata
from datetime import UTC, datetime

from piecework.protocol.money import format_amount

LONGEST_TEXT = 2_000
NOTHING = "\N{EN DASH}"

OUTCOMES = {
    "settled": "Settled",
    "claimed": "Claimed",
    "open": "Open",
    "failed": "Handed back",
    "reclaimed": "Reclaimed",
    "cancelled": "Cancelled",
    "expired": "Expired",
}

# Persian, Indic scripts and emoji need the joiners, and they reorder nothing.
_JOINERS = "\u200c\u200d"
_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))
_STRING_OR_LONG_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\w.])([1-9][0-9]{5,77})(?!\w)')
_YEAR_10000 = 253_402_300_800


def plain(text: str, limit: int = LONGEST_TEXT) -> str:
    """Return one line of at most `limit` characters, none of which hides or reorders others."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return text if text.isprintable() else "".join(map(_visible, text))


def _visible(character: str) -> str:
    if character.isspace():
        return " "
    is_control = unicodedata.category(character) in ("Cc", "Cf", "Cs")
    return "\ufffd" if is_control and character not in _JOINERS else character


def short(hex_text: str) -> str:
    return f"{hex_text[:8]}…{hex_text[-4:]}"


def number(value: float) -> str:
    return f"{round(value):,}"


def grouped(expression: str) -> str:
    """Write an expression's long numbers as 1_000_000, as a job file may."""
    return _STRING_OR_LONG_NUMBER.sub(
        lambda found: f"{int(found[1]):_}" if found[1] else found[0], plain(expression)
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def compact(value: float) -> str:
    """Format with three digits at most, for an axis or a headline."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size * 0.9995 <= value < size * 1000:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def percent(part: int, whole: int) -> str:
    """Format a share, rounded down so that 100% means all."""
    return f"{1000 * part // whole / 10:g}%" if whole else NOTHING


def tokens(atomic: int, decimals: int) -> str:
    """Format an amount exactly, with at least two places."""
    whole, _, fraction = format_amount(atomic, decimals).partition(".")
    return f"{int(whole):,}.{fraction:0<2}"


def about_tokens(atomic: int, decimals: int) -> str:
    """Format an amount to two places, or to three digits if it is under one token."""
    digits = len(str(atomic))
    unit: int = 10 ** max(0, decimals - 2 if digits > decimals else min(digits - 3, decimals - 2))
    return tokens(atomic - atomic % unit, decimals)


def duration(seconds: float, units: int = 2) -> str:
    left, parts = round(seconds), list[str]()
    for name, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count:,} {name}" if count else "")
    return " ".join(filter(None, parts[:units])) or "0 s"


def relative(at: int, now: int) -> str:
    if at > now:
        return f"in {duration(at - now)}"
    return "just now" if now - at < 60 else f"{duration(now - at, 1)} ago"


def moment(at: int, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return f"{datetime.fromtimestamp(at, UTC):{pattern}}" if at < _YEAR_10000 else "after 9999"


def iso(at: int) -> str:
    return moment(at, "%Y-%m-%dT%H:%M:%SZ")
