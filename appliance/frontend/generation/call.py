"""The work of one HTTP or gRPC call."""

from collections.abc import Sequence
from dataclasses import dataclass

from appliance.access.keys import Key
from appliance.frontend.inputs.job import Job
from appliance.web.exchange import Exchange


@dataclass(frozen=True, slots=True, kw_only=True)
class ApiCall:
    """One HTTP or gRPC call that is ready to run: its caller, and a job for each prompt."""

    caller: Key
    exchange: Exchange
    jobs: list[Job]
    stream_interval: int | None  # Tokens between two events. None if the reply is not streamed.
    name: str  # The id by which /abort_request finds the call,
    choice_names: Sequence[tuple[str, ...]] = ()  # and the ids by which it finds each choice.

    @property
    def is_offline(self) -> bool:
        """Whether the call is a row of a batch: admin proxies no other kind to a frontend."""
        return self.exchange.is_proxied
