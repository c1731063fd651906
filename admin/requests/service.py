"""Asks the frontends about their requests."""

import asyncio
from typing import Any

import numpy as np
from msgspec.structs import replace

from admin.models.served import ServedModel, ServedModels
from admin.requests.models import Latency, Quantiles, RequestOut, RequestPage
from appliance.access.journal import Audit, Journal
from appliance.protocol import inspection
from appliance.protocol.weights import State
from appliance.web.errors import not_found


class Requests:
    """The requests of all of this appliance's frontends. No database is needed."""

    def __init__(self, served: ServedModels, journal: Journal) -> None:
        self._served = served
        self._journal = journal

    async def longest(self, limit: int, *, are_live: bool) -> RequestPage:
        name = inspection.LIVE if are_live else inspection.SLOWEST
        found = []
        total = 0
        for model, (count, views) in await self._ask(name, limit):
            total += count
            found += [_shown(view, model.engine.state) for view in views]
        found.sort(key=lambda request: -request.total_ms)
        return RequestPage(data=found[:limit], total=total)

    async def latency(self) -> Latency:
        answers = await self._ask(inspection.LATENCIES)
        samples = [sample for _, answer in answers for sample in answer]  # (first token, total)
        if not samples:
            return Latency(requests=0, first_token_ms=None, total_ms=None)
        columns = (1e3 * np.quantile(samples, [0.5, 0.95], axis=0)).round(2).T
        first_token, total = (Quantiles(p50=p50, p95=p95) for p50, p95 in columns)
        return Latency(requests=len(samples), first_token_ms=first_token, total_ms=total)

    async def abort(self, name: str, entry: Audit) -> None:
        answers = await self._ask(inspection.ABORT, name)
        key_name = next(
            (answer for _, answer in answers if answer), None
        )  # From the frontend that had it.
        if key_name is None:
            raise not_found("running request", name)
        self._journal.write(replace(entry, target=name, detail=f"of the key {key_name}"))

    async def _ask(self, function: str, *args: object) -> list[tuple[ServedModel, Any]]:
        """The answers of each frontend, for each model."""
        models = self._served.by_deployment.values()
        calls = [model.peers.lookup(function).broadcast(*args) for model in models]
        by_model = zip(models, await asyncio.gather(*calls), strict=True)
        return [(model, answer) for model, answers in by_model for answer in answers.values()]


def _shown(view: dict[str, Any], engine: State) -> RequestOut:
    """A frontend knows that a request was admitted, but not that the steps have stopped since."""
    request = RequestOut.model_validate(view)
    if request.state == "running" and (engine.paused or engine.released or engine.is_asleep):
        request.state = "paused"
    return request
