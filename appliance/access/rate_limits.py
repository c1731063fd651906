"""The checks of a request against an account's limits, and OpenAI's rate limit headers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from appliance.access.accounts import Account
from appliance.access.amounts import NOTHING, Amount, plain
from appliance.access.periods import Period

_LIFE_BUDGET_RETRY_SECONDS = 3600  # A budget for life does not renew, but an operator may raise it.


class OverLimitError(Exception):
    """A request that is over a limit of its key or its tenant, with the headers for its 429."""

    def __init__(self, limit: str, message: str, *, retry_seconds: float) -> None:
        super().__init__(message)
        self.limit = limit
        whole_seconds = math.ceil(round(retry_seconds, 3))
        self.headers = {"Retry-After": str(max(whole_seconds, 1))}

    @property
    def code(self) -> str:
        """OpenAI's code for the error."""
        is_spent = self.limit in ("token_budget", "spend_limit")
        return "insufficient_quota" if is_spent else "rate_limit_exceeded"


class _Allowance(NamedTuple):
    """One limit, as the headers describe it."""

    unit: str
    limit: int
    left: float
    reset_seconds: float | None


@dataclass(slots=True, kw_only=True)
class LimitState:
    """How much of each of its limits an account has used, at the moment `now`."""

    account: Account
    now: float
    request_level: float  # Of the leaky bucket behind `requests_per_minute`.
    token_level: float  # Of the one behind `tokens_per_minute`.
    num_running: int
    unspent: Amount  # Of the budget.
    reserved: Amount  # By running requests, on all appliances.

    @property
    def limits_tokens(self) -> bool:
        return self.account.has_budget or bool(self.account.tokens_per_minute)

    @property
    def free(self) -> Amount:
        """What is neither spent nor reserved of the budget."""
        return self.unspent - self.reserved

    @property
    def ceiling(self) -> Amount:
        """The most that a new request may use, should the running ones use no more."""
        rate = self.account.tokens_per_minute
        if rate and rate - self.token_level < self.unspent.tokens:
            return Amount(int(rate - self.token_level), self.unspent.cost)
        return self.unspent

    def check_budget(self, needed: Amount) -> None:
        """Raises `OverLimitError` if too little of the budget is unspent."""
        if needed.fits(self.unspent):
            return
        account = self.account
        left = self.unspent.at_least(NOTHING)
        retry_seconds = self._renewal_seconds() or _LIFE_BUDGET_RETRY_SECONDS
        if needed.tokens > self.unspent.tokens:
            detail = f"has {left.tokens:,} left of a budget of {account.token_budget:,}"
            message = f"{_needs(needed)}, but {account.subject} {detail}"
            raise OverLimitError("token_budget", message, retry_seconds=retry_seconds)
        detail = f"has {plain(left.cost)} left of a spend limit of {plain(account.budget.cost)}"
        message = f"this request can cost {plain(needed.cost)}, but {account.subject} {detail}"
        raise OverLimitError("spend_limit", message, retry_seconds=retry_seconds)

    def check_load(self, needed: Amount) -> None:
        """Raises `OverLimitError` if the account's running or recent requests leave no room."""
        subject = self.account.subject
        if not needed.fits(self.free):
            message = f"{_needs(needed)}, but running requests hold the rest of {subject}'s budget"
            raise OverLimitError("token_budget_reserved", message, retry_seconds=1)
        limit = self.account.max_concurrent
        if limit and self.num_running >= limit:
            message = f"{subject} may run {limit:,} requests at once"
            raise OverLimitError("max_concurrent", message, retry_seconds=1)
        limit = self.account.requests_per_minute
        if limit and self.request_level + 1 > limit:
            excess = self.request_level + 1 - limit
            message = f"{subject} may make {limit:,} requests a minute"
            raise OverLimitError("requests_per_minute", message, retry_seconds=excess / limit * 60)
        limit = self.account.tokens_per_minute
        if limit and self.token_level + needed.tokens > limit:
            excess = self.token_level + min(needed.tokens, limit) - limit
            if needed.tokens > limit:
                detail = f"more than {subject}'s {limit:,} a minute: make it smaller"
                excess = max(excess, limit)
            else:
                left = max(int(limit - self.token_level), 0)
                detail = f"but {subject} has {left:,} left of {limit:,} a minute"
            message = f"{_needs(needed)}, {detail}"
            raise OverLimitError("tokens_per_minute", message, retry_seconds=excess / limit * 60)

    def allowances(self) -> list[_Allowance]:
        account = self.account
        allowances = []
        if limit := account.requests_per_minute:
            allowances.append(_rate_allowance("requests", limit, self.request_level))
        if limit := account.tokens_per_minute:
            allowances.append(_rate_allowance("tokens", limit, self.token_level))
        if account.token_budget is not None:
            allowances.append(
                _Allowance(
                    "tokens", account.token_budget, self.free.tokens, self._renewal_seconds()
                )
            )
        return allowances

    def _renewal_seconds(self) -> float | None:
        """The time until the budget renews, or None if it never does."""
        period = self.account.budget_period
        return None if period is Period.LIFE else period.end(self.now) - self.now


def tightest_headers(states: Sequence[LimitState]) -> dict[str, str]:
    """OpenAI's `x-ratelimit-*` headers, for whichever limit on each unit has the least left."""
    tightest: dict[str, _Allowance] = {}
    for state in states:
        for allowance in state.allowances():
            if allowance.unit not in tightest or allowance.left < tightest[allowance.unit].left:
                tightest[allowance.unit] = allowance
    headers = {}
    for unit, limit, left, reset_seconds in tightest.values():
        headers[f"x-ratelimit-limit-{unit}"] = str(limit)
        headers[f"x-ratelimit-remaining-{unit}"] = str(max(int(left), 0))
        if reset_seconds is not None:
            headers[f"x-ratelimit-reset-{unit}"] = f"{reset_seconds:.3f}s"
    return headers


def _needs(amount: Amount) -> str:
    return f"this request needs {amount.tokens:,} tokens"


def _rate_allowance(unit: str, limit: int, level: float) -> _Allowance:
    return _Allowance(unit, limit, limit - level, reset_seconds=level / limit * 60)
