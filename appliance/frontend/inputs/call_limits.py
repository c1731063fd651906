"""Applies a key's `requests_per_minute` and `max_concurrent` to a call as it arrives."""

import time

from msgspec.structs import replace

from appliance.access.keys import Key
from appliance.access.quotas import QuotaTable
from appliance.access.rate_limits import OverLimitError
from appliance.web.errors import ApiError
from appliance.web.exchange import Exchange


class CallLimits:
    """Counts each key's calls, whether or not they go on to generate.

    Its table is not the one for tokens, which learns of a call only once that is prepared.
    """

    def __init__(self, table: QuotaTable) -> None:
        self._table = table

    def admit(self, key: Key, exchange: Exchange) -> None:
        """Counts the call until its reply ends, or raises 429. The rows of batches are exempt."""
        if exchange.is_proxied or not (key.requests_per_minute or key.max_concurrent):
            return
        key = replace(key, tokens_per_minute=None, token_budget=None)
        try:
            # The table keeps only a reservation that holds a token.
            reservation = self._table.reserve(key, 1, 1, time.time())
        except OverLimitError as over:
            raise ApiError(
                429, str(over), over.limit, "rate_limit_exceeded", over.headers
            ) from None
        exchange.reply_headers |= reservation.headers
        exchange.cleanups.callback(lambda: self._table.settle(reservation, 0, time.time()))
