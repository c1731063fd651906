"""The calendar periods, in UTC, by which usage is summed and budgets renew."""

from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from types import MappingProxyType

FOREVER = 2**40
_DAY = 86400
_FIRST_MONDAY = 4 * _DAY


class Period(StrEnum):
    """From the longest to the shortest."""

    LIFE = "life"
    MONTH = "month"
    WEEK = "week"
    DAY = "day"
    HOUR = "hour"
    MINUTE = "minute"

    def start(self, time: float) -> int:
        """Of the period that holds `time`."""
        if self is Period.LIFE:
            return 0
        if self is Period.MONTH:
            return int(time) // _DAY * _DAY - (datetime.fromtimestamp(time, UTC).day - 1) * _DAY
        return int(time) - (int(time) - _FIRST_MONDAY) % _SECONDS[self]

    def end(self, time: float) -> int:
        if self is Period.LIFE:
            return FOREVER
        if self is Period.MONTH:
            return self.start(self.start(time) + 31 * _DAY)
        return self.start(time) + _SECONDS[self]


_SECONDS = MappingProxyType(
    {Period.WEEK: 7 * _DAY, Period.DAY: _DAY, Period.HOUR: 3600, Period.MINUTE: 60}
)


def current_starts(time: float) -> tuple[tuple[Period, int], ...]:
    """The start of each period that holds `time`."""
    return _starts(int(time) // 60)


@lru_cache(maxsize=4)
def _starts(minute: int) -> tuple[tuple[Period, int], ...]:
    return tuple((period, period.start(minute * 60)) for period in Period)
