"""The calendar periods, in UTC, by which usage is summed and budgets renew."""

from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from types import MappingProxyType

FOREVER = 2**40
_DAY = 86400
_FIRST_MONDAY = 4 * _DAY  # Of 1970. Weeks start on Mondays.


class Period(StrEnum):
    """A calendar period in UTC. The members go from the longest to the shortest."""

    LIFE = "life"
    MONTH = "month"
    WEEK = "week"
    DAY = "day"
    HOUR = "hour"
    MINUTE = "minute"

    def start(self, time: float) -> int:
        """The start of the period that contains `time`, in seconds since 1970."""
        if self is Period.LIFE:
            return 0
        if self is Period.MONTH:
            return _month_start(int(time) // _DAY * _DAY)
        return int(time) - (int(time) - _FIRST_MONDAY) % _SECONDS[self]

    def end(self, time: float) -> int:
        """The end of the period that contains `time`, which is the start of the next one."""
        if self is Period.LIFE:
            return FOREVER
        if self is Period.MONTH:
            return self.start(self.start(time) + 31 * _DAY)
        return self.start(time) + _SECONDS[self]


_SECONDS = MappingProxyType(
    {Period.WEEK: 7 * _DAY, Period.DAY: _DAY, Period.HOUR: 3600, Period.MINUTE: 60}
)


@lru_cache(maxsize=4)
def _month_start(midnight: int) -> int:
    return midnight - (datetime.fromtimestamp(midnight, UTC).day - 1) * _DAY


def current_starts(time: float) -> tuple[tuple[Period, int], ...]:
    """The start of each period that contains `time`."""
    return _starts(int(time) // 60)


@lru_cache(maxsize=4)
def _starts(minute: int) -> tuple[tuple[Period, int], ...]:
    return tuple((period, period.start(minute * 60)) for period in Period)
