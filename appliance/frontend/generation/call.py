"""The work of one HTTP or gRPC call."""

from collections.abc import Sequence
from dataclasses import dataclass

from appliance.access.keys import Key
from appliance.frontend.inputs.job import Job
from appliance.web.exchange import Exchange


@dataclass(frozen=True, slots=True)
class ApiCall:
    """One HTTP or gRPC call's work."""

    caller: Key
    exchange: Exchange
    jobs: list[Job]
    stream_interval: (
        int | None
    )  # Tokens between two wakings of the reader; None wakes it at the end.
    # What /abort_request knows it by, and each of its choices:
    name: str
    choice_names: Sequence[tuple[str, ...]] = ()

    @property
    def is_offline(self) -> bool:
        """Only the rows of batches are relayed to a front."""
        return self.exchange.is_proxied
