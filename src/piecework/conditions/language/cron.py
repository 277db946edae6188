"""Parsers of cron lines into bitmasks, and of time zones into tables of UTC offsets."""

import re
from datetime import datetime, timedelta
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from piecework.conditions.schedule import DAY, HORIZON, MAX_OFFSETS, Cron
from piecework.conditions.source.document import quote, suggestion
from piecework.protocol.errors import InvalidInput

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = "minute, hour, day of the month, month and day of the week"
_MAX_LENGTH = 500


def split_zone(text: str) -> tuple[ZoneInfo | None, str]:
    """Return the zone of a leading `CRON_TZ=` or `TZ=`, if there is one, and the rest."""
    found = re.fullmatch(r"(?:CRON_)?TZ=(\S*)(.*)", text, re.IGNORECASE | re.DOTALL)
    return (parse_zone(found[1]), found[2].strip()) if found else (None, text)


def may_be_quartz(text: str) -> bool:
    """Return whether the line has Quartz's form and a numbered weekday, which Quartz shifts."""
    fields = split_zone(text)[1].split()
    return len(fields) == 6 and fields[3] == "?" and fields[5][0].isdecimal()


def parse_cron(text: str) -> Cron:
    fields = _unix_fields(text)
    if re.search(r"[L#]|W(?!ED)", fields[2] + " " + fields[4]):
        raise InvalidInput("Unix cron has no L, W or #, and the chain cannot check them.")
    # A range may end on Sunday, which is 7 there.
    fields[4] = re.sub(r"(?<!SUN)-SUN", "-7", fields[4])
    try:
        line = CronSim(" ".join(fields), datetime(2000, 1, 1))
    except CronSimError as error:
        raise InvalidInput(f"{error} in {quote(text)}. The fields are {_FIELDS}.") from None
    return Cron(
        minutes=sum(1 << minute for minute in line.minutes),
        hours=sum(1 << hour for hour in line.hours),
        days=sum(1 << day for day in line.days),
        months=sum(1 << month for month in line.months),
        weekdays=sum({1 << day % 7 for day in line.weekdays if isinstance(day, int)}),
        either_day=not line.day_and,
        fixed_time=not fields[0].startswith("*") and not fields[1].startswith("*"),
    )


def _unix_fields(text: str) -> list[str]:
    """Return the five fields of Unix cron, from a line that may have seconds first and `?`."""
    fields = _NICKNAMES.get(text.lower(), text).upper().split()
    if fields[:1] == ["@EVERY"]:
        interval = "".join(fields[1:]).lower()
        example = interval if re.fullmatch(r"(\d{1,9}[hms]){1,3}", interval) else "1h"
        raise InvalidInput(f"An interval is not a cron line. Write `every: {example}` instead.")
    if len(fields) not in (5, 6) or len(text) > _MAX_LENGTH:
        raise InvalidInput(
            f'{quote(text)} is not five fields, like "0 9 * * MON": {_FIELDS}. A 0 for the seconds '
            "may come before them."
        )
    *seconds, minute, hour, day, month, weekday = fields
    # AWS's lines end with a year and always have a `?`, which then falls on the hour or the month.
    if "?" in minute + hour + month:
        raise InvalidInput(
            "`?` stands only for a day of the month or of the week. Six fields start with the "
            "seconds: if this line ends with a year, remove that."
        )
    if seconds and seconds[0].strip("0"):
        raise InvalidInput(
            "Due times are whole minutes, so the first of six fields, the seconds, must be 0. For "
            "a shorter interval, use `every`."
        )
    days = day, weekday = day.replace("?", "*"), weekday.replace("?", "*")
    if seconds and not {"*", "*/1"} & set(days) and any(each.startswith("*/") for each in days):
        raise InvalidInput(
            "Cron programs disagree on whether both day fields must match when one has */. Write "
            "five fields for both, or a range such as 1-31/2 for either."
        )
    return [minute, hour, day, month, weekday]


def parse_zone(text: str) -> ZoneInfo:
    """Load a zone from the tzdata package. `ZoneInfo(name)` would prefer the host's own files."""
    names = _zone_names()
    name = names.get(text.lower())
    if name is None:
        hint = suggestion(text, names.values())
        raise InvalidInput(f"{quote(text)} is not a time zone, like Europe/Berlin.{hint}")
    with files("tzdata.zoneinfo").joinpath(name).open("rb") as file:
        return ZoneInfo.from_file(file, name)


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in files("tzdata").joinpath("zones").read_text().split()}


def offsets_of(zone: ZoneInfo, now: int) -> tuple[tuple[int, int], ...]:
    """Return the zone's UTC offsets for the longest life that a job can be extended to."""

    def offset_at(time: int) -> int:
        offset = datetime.fromtimestamp(time, zone).utcoffset() or timedelta()
        return offset // timedelta(seconds=1)

    # From yesterday, since an hour that is being repeated began before now.
    table = [(0, offset_at(now - DAY))]
    for day in range(now, now + HORIZON, DAY):
        if offset_at(day) != table[-1][1]:
            before, after = day - DAY, day
            while after - before > 1:
                middle = (before + after) // 2
                same = offset_at(middle) == table[-1][1]
                before, after = (middle, after) if same else (before, middle)
            table.append((after, offset_at(after)))
    return () if table == [(0, 0)] else tuple(table[:MAX_OFFSETS])
