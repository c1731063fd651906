"""Accounts: the keys and tenants against whose limits a request counts."""

from decimal import Decimal

from msgspec import Struct

from appliance.access.amounts import UNLIMITED, Amount
from appliance.access.periods import Period

Spent = dict[Period, tuple[int, Amount]]  # Each period's start, and what was used since then.


class Account(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The limits of a key, or those of a tenant for all its keys together."""

    id: str
    number: int  # Its row in the quota table.
    name: str
    models: frozenset[str] | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    token_budget: int | None = None
    spend_limit: Decimal | None = None
    budget_period: Period = Period.LIFE
    spent: Spent = {}  # The database's, from which the quota table starts counting.
    epoch: str = ""  # Changes when the database is restored.

    @property
    def subject(self) -> str:
        """What an error message calls the account."""
        return "this key's tenant"

    @property
    def has_budget(self) -> bool:
        return self.token_budget is not None or self.spend_limit is not None

    @property
    def budget(self) -> Amount:
        """What the account may use in one `budget_period`."""
        return Amount(
            UNLIMITED.tokens if self.token_budget is None else self.token_budget,
            UNLIMITED.cost if self.spend_limit is None else self.spend_limit,
        )

    def allows_any(self, *models: str) -> bool:
        """Whether `models` holds any of these names, which all stand for one model."""
        return self.models is None or not self.models.isdisjoint(models)
