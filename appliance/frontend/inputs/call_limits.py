"""Applies `requests_per_minute` and `max_concurrent` to a call as it arrives."""

import time

from appliance.access.calls import CallTable
from appliance.access.keys import Key
from appliance.access.rate_limits import OverLimitError
from appliance.web.errors import ApiError
from appliance.web.exchange import Exchange


class CallLimits:
    """Counts the calls of each key and tenant, whether or not they go on to generate.

    Its table is not the one for tokens, which learns of a call only once that is prepared.
    """

    def __init__(self, table: CallTable) -> None:
        self._table = table

    def admit(self, key: Key, exchange: Exchange) -> None:
        """Counts the call until its reply ends, or raises 429. The rows of batches are exempt."""
        accounts = [
            each for each in key.accounts if each.requests_per_minute or each.max_concurrent
        ]
        if exchange.is_proxied or not accounts:
            return
        try:
            exchange.reply_headers |= self._table.begin(accounts, time.time())
        except OverLimitError as over:
            raise ApiError(429, str(over), over.limit, over.code, over.headers) from None
        exchange.cleanups.callback(self._table.end, accounts)
