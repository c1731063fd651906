"""The checks of a request against an account's limits, and OpenAI's rate limit headers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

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


@dataclass(slots=True, kw_only=True)
class LimitState:
    """How much of its budget and its token rate an account has used, at the moment `now`."""

    account: Account
    now: float
    token_level: float  # Of the leaky bucket behind `tokens_per_minute`.
    num_running: int
    has_growing: bool  # Some of them reserve as they go.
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

    def budget_only(self) -> "LimitState":
        account = msgspec.structs.replace(self.account, tokens_per_minute=None, max_concurrent=None)
        return replace(self, account=account)

    def check_budget(self, needed: Amount) -> None:
        """Raises `OverLimitError` if too little of the budget is unspent."""
        if needed.fits(self.unspent):
            return
        account = self.account
        left = self.unspent.at_least(NOTHING)
        retry_seconds = self.renewal_seconds() or _LIFE_BUDGET_RETRY_SECONDS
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
        # A reply that reserves as it goes would be cut short if this one took all that is free.
        if not (needed * 2 if self.has_growing else needed).fits(self.free):
            message = f"{_needs(needed)}, but running requests hold the rest of {subject}'s budget"
            raise OverLimitError("token_budget_reserved", message, retry_seconds=1)
        check_concurrent(self.account, self.num_running)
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

    def renewal_seconds(self) -> float | None:
        """The time until the budget renews, or None if it never does."""
        period = self.account.budget_period
        return None if period is Period.LIFE else period.end(self.now) - self.now


def check_concurrent(account: Account, num_running: int) -> None:
    limit = account.max_concurrent
    if limit and num_running >= limit:
        message = f"{account.subject} may run {limit:,} requests at once"
        raise OverLimitError("max_concurrent", message, retry_seconds=1)


def tightest_headers(states: Sequence[LimitState]) -> dict[str, str]:
    """The headers of whichever token rate or token budget has the least left."""
    least_left, limit, reset_seconds = math.inf, None, None
    for state in states:
        rate = state.account.tokens_per_minute
        if rate and (left := rate - state.token_level) < least_left:
            least_left, limit, reset_seconds = left, rate, state.token_level / rate * 60
        budget = state.account.token_budget
        if budget is not None and (left := state.free.tokens) < least_left:
            least_left, limit, reset_seconds = left, budget, state.renewal_seconds()
    return {} if limit is None else rate_headers("tokens", least_left, limit, reset_seconds)


def rate_headers(unit: str, left: float, limit: int, reset_seconds: float | None) -> dict[str, str]:
    """OpenAI's `x-ratelimit-*` headers."""
    headers = {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": str(max(int(left), 0)),
    }
    if reset_seconds is not None:
        headers[f"x-ratelimit-reset-{unit}"] = f"{reset_seconds:.3f}s"
    return headers


def _needs(amount: Amount) -> str:
    return f"this request needs {amount.tokens:,} tokens"
