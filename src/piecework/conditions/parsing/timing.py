"""Parsing of the keys that say when a job is due."""

import re
from zoneinfo import ZoneInfo

from piecework.conditions.job import TimingSpec
from piecework.conditions.language.cron import parse_cron, parse_zone, split_zone
from piecework.conditions.language.literals import (
    LAST_TIME,
    parse_duration,
    parse_integer,
    parse_time,
)
from piecework.conditions.source.document import DocNode, parse_optional

# Anything smaller is no Unix time that was meant: 20270131 would be a day in 1970.
_EARLIEST_START = 1_000_000_000


def timing(keys: dict[str, DocNode]) -> TimingSpec:
    if "every" in keys and "cron" in keys:
        raise keys["cron"].error("Give `every` or `cron`, not both.")
    if "window" in keys and not keys.keys() & {"every", "cron", "start"}:
        raise keys["window"].error("`window` needs a due time: add `every`, `cron` or `start`.")
    zone = _zone(keys)
    start, delay = parse_optional(keys, "start", lambda text: _start(text, zone)) or (None, None)
    every = parse_optional(keys, "every", parse_duration)
    window = parse_optional(keys, "window", parse_duration)
    cron = parse_optional(keys, "cron", lambda text: parse_cron(split_zone(text)[1]))
    return TimingSpec(every, cron, zone, start, delay, window)


def _zone(keys: dict[str, DocNode]) -> ZoneInfo:
    stated = parse_optional(keys, "timezone", parse_zone)
    in_cron = keys["cron"].parse(split_zone)[0] if "cron" in keys else None
    if stated and in_cron and stated.key != in_cron.key:
        raise keys["cron"].error(
            f"The line's zone is {in_cron.key}, but `timezone` is {stated.key}. Remove one."
        )
    return stated or in_cron or parse_zone("UTC")


def _start(text: str, zone: ZoneInfo) -> tuple[int | None, int | None]:
    """Return `start` as a Unix time, or else as a delay from creation."""
    if text.isdecimal():
        return parse_integer(text, _EARLIEST_START, LAST_TIME), None
    if re.fullmatch(r"(\d+ ?[A-Za-z] ?)+", text):
        return None, parse_duration(text)
    call = re.fullmatch(r"""=?\s*time\(["'](.*)["']\)""", text)
    return max(1, parse_time(call[1] if call else text, zone)), None
