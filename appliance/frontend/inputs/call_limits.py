"""Applies `requests_per_minute` and `max_concurrent` to a call as it arrives."""

import time

from appliance.access.amounts import NOTHING, Amount
from appliance.access.keys import Key
from appliance.access.quotas import QuotaTable
from appliance.access.rate_limits import OverLimitError
from appliance.web.errors import ApiError
from appliance.web.exchange import Exchange

_ONE_TOKEN = Amount(1)  # The table keeps only a reservation that holds a token.


class CallLimits:
    """Counts the calls of each key and tenant, whether or not they go on to generate.

    Its table is not the one for tokens, which learns of a call only once that is prepared.
    """

    def __init__(self, table: QuotaTable) -> None:
        self._table = table

    def admit(self, key: Key, exchange: Exchange) -> None:
        """Counts the call until its reply ends, or raises 429. The rows of batches are exempt."""
        is_limited = any(each.requests_per_minute or each.max_concurrent for each in key.accounts)
        if exchange.is_proxied or not is_limited:
            return
        key = key.without("tokens_per_minute", "token_budget", "spend_limit")
        try:
            reservation = self._table.reserve(key, _ONE_TOKEN, _ONE_TOKEN, time.time())
        except OverLimitError as over:
            raise ApiError(429, str(over), over.limit, over.code, over.headers) from None
        exchange.reply_headers |= reservation.headers
        exchange.cleanups.callback(lambda: self._table.settle(reservation, NOTHING, time.time()))
