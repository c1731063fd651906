"""Reads the `bootstrap_*` fields of prefill/decode disaggregation.

A gateway sends each request to a prefill and to a decode worker. Its bootstrap room is the number
under which the two find each other for the KV transfer.
"""

from typing import Annotated, Protocol, TypeVar

from pydantic import Field, StrictInt

from appliance.frontend.inputs.fields import Label, PerPrompt
from appliance.protocol.request import BootstrapRoom
from appliance.web.errors import invalid

T = TypeVar("T")
Hosts = PerPrompt[Label | None]
Ports = PerPrompt[Annotated[StrictInt, Field(ge=1, le=65535)] | None]
Rooms = PerPrompt[Annotated[StrictInt, Field(ge=0, lt=2**64)] | None]

_DEFAULT_PORT = 8998
# With room 0, SGLang's way to say that no KV is transferred. It is a real host: never dial it.
_FAKE_HOST = "2.2.2.2"


class BootstrapFields(Protocol):
    """A body that a disaggregating gateway can add its fields to."""

    bootstrap_host: Hosts
    bootstrap_port: Ports
    bootstrap_room: Rooms


def first_given_field(body: BootstrapFields) -> str | None:
    """The name of a `bootstrap_*` field that has a value, if any has."""
    for field in "bootstrap_room", "bootstrap_host", "bootstrap_port":
        if any(value not in (None, "") for value in getattr(body, field)):
            return field
    return None


def bootstrap_rooms(body: BootstrapFields, num_prompts: int, n: int) -> list[BootstrapRoom]:
    """A room for each prompt; or none, if the caller says that no KV is transferred."""
    hosts = _per_prompt("bootstrap_host", body.bootstrap_host, num_prompts, n)
    ports = _per_prompt("bootstrap_port", body.bootstrap_port, num_prompts, n)
    numbers = _per_prompt("bootstrap_room", body.bootstrap_room, num_prompts, n)
    if set(zip(hosts, numbers, strict=True)) == {(_FAKE_HOST, 0)}:
        return []
    rooms = []
    for index, (host, port, number) in enumerate(zip(hosts, ports, numbers, strict=True)):
        if number is None:
            message = "this worker does half of each request: send it through a gateway"
            raise invalid("bootstrap_room", f"{message} that has --pd-disaggregation")
        if len(body.bootstrap_room) == 1:  # The prompts of a batch count on from it.
            number += index
        rooms.append(BootstrapRoom(number % 2**64, _address(host, port)))
    if len({room.number for room in rooms}) < num_prompts:
        raise invalid("bootstrap_room", "each prompt needs a room of its own")
    return rooms


def _address(host: str | None, port: int | None) -> str:
    host = (host or "").lower().strip("[]")
    if ":" in host:
        host = f"[{host}]"
    return f"{host}:{port or _DEFAULT_PORT}"


def _per_prompt(field: str, values: list[T], num_prompts: int, n: int) -> list[T]:
    """One value for each prompt. A gateway may give one for each sample, but those share KV."""
    if len(values) not in (1, num_prompts, num_prompts * n):
        raise invalid(field, f"{len(values):,} values for {num_prompts:,} prompts")
    return values * num_prompts if len(values) == 1 else values[:: len(values) // num_prompts]
