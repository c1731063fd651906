"""The checks of a request against its key's limits, and OpenAI's rate limit headers."""

import math
from dataclasses import dataclass

from appliance.access.keys import Key
from appliance.access.periods import Period

_LIFE_BUDGET_RETRY_SECONDS = 3600  # A budget for life does not renew, but an operator may raise it.


class OverLimitError(Exception):
    """A request that is over one of its key's limits, with the headers for its 429."""

    def __init__(
        self, limit: str, message: str, *, retry_seconds: float, headers: dict[str, str]
    ) -> None:
        super().__init__(message)
        self.limit = limit
        whole_seconds = math.ceil(round(retry_seconds, 3))
        self.headers = headers | {"Retry-After": str(max(whole_seconds, 1))}


@dataclass(slots=True, kw_only=True)
class LimitState:
    """How much of each of its limits a key has used, at the moment `now`."""

    key: Key
    now: float
    request_level: float  # Of the leaky bucket behind `requests_per_minute`.
    token_level: float  # Of the one behind `tokens_per_minute`.
    num_running: int
    unspent_tokens: float  # Of the budget. Infinite if the key has none.
    reserved_tokens: int  # By running requests, on all appliances.

    @property
    def available_tokens(self) -> float:
        """The most tokens that a new request may reserve."""
        rate_left = (self.key.tokens_per_minute or math.inf) - self.token_level
        return min(self.unspent_tokens - self.reserved_tokens, rate_left)

    def check(self, num_tokens: int) -> None:
        """Raises `OverLimitError` for the first limit that a request of this size is over."""
        self._check_budget(num_tokens)
        limit = self.key.max_concurrent
        if limit and self.num_running >= limit:
            message = f"this key may run {limit:,} requests at once"
            raise self._error("max_concurrent", message, retry_seconds=1)
        self._check_rates(num_tokens)

    def headers(self) -> dict[str, str]:
        """OpenAI's `x-ratelimit-*` headers.

        For tokens they describe whichever of the rate and the budget has less left.
        """
        key = self.key
        headers: dict[str, str] = {}
        if key.requests_per_minute:
            headers |= _rate_headers("requests", key.requests_per_minute, self.request_level)
        budget_left = self.unspent_tokens - self.reserved_tokens
        rate = key.tokens_per_minute
        if key.token_budget is not None and (not rate or budget_left < rate - self.token_level):
            headers |= _headers("tokens", key.token_budget, budget_left, self._renewal_seconds())
        elif rate:
            headers |= _rate_headers("tokens", rate, self.token_level)
        return headers

    def _check_budget(self, num_tokens: int) -> None:
        if num_tokens > self.unspent_tokens:
            left = max(self.unspent_tokens, 0)
            budget = self.key.token_budget
            message = f"{_needs(num_tokens)}, but {left:,} of a budget of {budget:,} are left"
            retry_seconds = self._renewal_seconds() or _LIFE_BUDGET_RETRY_SECONDS
            raise self._error("token_budget", message, retry_seconds)
        if num_tokens > self.unspent_tokens - self.reserved_tokens:
            message = (
                f"{_needs(num_tokens)}, but running requests hold the rest of the budget: "
                "give them max_tokens"
            )
            raise self._error("token_budget_reserved", message, retry_seconds=1)

    def _check_rates(self, num_tokens: int) -> None:
        limit = self.key.requests_per_minute
        if limit and self.request_level + 1 > limit:
            excess = self.request_level + 1 - limit
            message = f"this key may make {limit:,} requests a minute"
            raise self._error("requests_per_minute", message, excess / limit * 60)
        limit = self.key.tokens_per_minute
        if limit and self.token_level + num_tokens > limit:
            excess = self.token_level + num_tokens - limit
            if num_tokens > limit:
                detail = f"more than the key's {limit:,} a minute: make it smaller"
            else:
                detail = f"but {int(limit - self.token_level):,} of {limit:,} a minute are left"
            message = f"{_needs(num_tokens)}, {detail}"
            raise self._error("tokens_per_minute", message, min(excess / limit, 1) * 60)

    def _renewal_seconds(self) -> float | None:
        """The time until the budget renews, or None if it never does."""
        period = self.key.budget_period
        return None if period is Period.LIFE else period.end(self.now) - self.now

    def _error(self, limit: str, message: str, retry_seconds: float) -> OverLimitError:
        return OverLimitError(limit, message, retry_seconds=retry_seconds, headers=self.headers())


def _needs(num_tokens: int) -> str:
    return f"this request needs {num_tokens:,} tokens"


def _rate_headers(unit: str, limit: int, level: float) -> dict[str, str]:
    return _headers(unit, limit, limit - level, reset_seconds=level / limit * 60)


def _headers(unit: str, limit: int, left: float, reset_seconds: float | None) -> dict[str, str]:
    headers = {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": str(max(int(left), 0)),
    }
    if reset_seconds is not None:
        headers[f"x-ratelimit-reset-{unit}"] = f"{reset_seconds:.3f}s"
    return headers
