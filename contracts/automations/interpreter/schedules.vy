# pragma version 0.4.3
"""
@title Schedules
@notice Whether a job is due. A run uses up every due time before it, so there is never a backlog.
"""

from . import request

START_ONLY: constant(uint256) = 0
EVERY: constant(uint256) = 1

# Where the parts of a cron schedule start.
MASKS: constant(uint256) = 14
OFFSETS: constant(uint256) = 34

EITHER_DAY: constant(uint256) = 1
FIXED_TIME: constant(uint256) = 2

MAX_OFFSETS: constant(uint256) = 32
MAX_SKIPPED_MINUTES: constant(uint256) = 120
DAY: constant(uint256) = 86_400


@internal
@view
def is_due(schedule: uint256) -> bool:
    fields: uint256 = request.fetch(schedule)
    kind: uint256 = fields >> 248
    created_at: uint256 = request.word(request.CREATED_AT)
    start: uint256 = (fields >> 208) & (2**40 - 1)
    if start == 0:
        start = created_at
    if block.timestamp < start:
        return False

    due: uint256 = start
    if kind == EVERY:
        due = block.timestamp - (block.timestamp - start) % ((fields >> 176) & (2**32 - 1))
    elif kind != START_ONLY:
        due = request.word(request.DUE)
        if due > block.timestamp or due < max(start, created_at) or not self.matches(schedule, due):
            return False
    window: uint256 = (fields >> 144) & (2**32 - 1)
    if window != 0 and block.timestamp > due + window:
        return False
    return kind == START_ONLY or due > request.word(request.LAST_RUN_AT)


@internal
@view
def matches(schedule: uint256, time: uint256) -> bool:
    masks: uint256 = request.fetch(schedule + MASKS)

    # The local time by the offset that holds, and by the one before it.
    local: uint256 = time
    former: uint256 = time
    changed_at: uint256 = 0
    for i: uint256 in range(request.fetch(schedule + OFFSETS) >> 248, bound=MAX_OFFSETS):
        entry: uint256 = request.fetch(schedule + OFFSETS + 1 + 9 * i)
        if i != 0 and entry >> 216 > time:
            break
        offset: uint256 = (entry >> 184) & (2**32 - 1)
        shifted: uint256 = time + offset - (offset >> 31 << 32)
        former = shifted if i == 0 else local
        local = shifted
        changed_at = 0 if i == 0 else entry >> 216

    if (masks >> 96) & FIXED_TIME != 0:
        if local < former and time < changed_at + former - local:
            return False
        if local > former and time == changed_at:
            for i: uint256 in range(MAX_SKIPPED_MINUTES):
                if former + 60 * i >= local:
                    break
                if self.minute_matches(masks, former + 60 * i):
                    return True
    return self.minute_matches(masks, local)


@internal
@pure
def minute_matches(masks: uint256, local: uint256) -> bool:
    """
    @param masks From the top: minutes 8, hours 4, days 4, months 2, weekdays 1 and rules 1 bytes.
    """
    minute_bit: uint256 = masks >> 192 >> (local // 60 % 60)
    hour_bit: uint256 = masks >> 160 >> (local // 3_600 % 24)
    if local % 60 != 0 or minute_bit & hour_bit & 1 == 0:
        return False

    month: uint256 = 0
    day: uint256 = 0
    month, day = self.month_and_day(local // DAY)
    month_bit: uint256 = masks >> 112 >> month
    day_bit: uint256 = masks >> 128 >> day
    weekday_bit: uint256 = masks >> 104 >> ((local // DAY + 4) % 7)  # 1970 began on a Thursday
    if (masks >> 96) & EITHER_DAY != 0:
        return month_bit & (day_bit | weekday_bit) & 1 == 1
    return month_bit & day_bit & weekday_bit & 1 == 1


@internal
@pure
def month_and_day(days_since_1970: uint256) -> (uint256, uint256):
    """
    @dev Years are counted from 1 March of the year 0, which puts each leap day last. Four
         centuries are then 146,097 days, four years 1,461, and five months 153.
    """
    in_century: uint256 = (4 * (days_since_1970 + 719_468) + 3) % 146_097 // 4
    in_year: uint256 = (4 * in_century + 3) % 1_461 // 4
    fifths: uint256 = 5 * in_year + 2
    return (fifths // 153 + 2) % 12 + 1, fifths % 153 // 5 + 1
