"""What rank 0 tells the other ranks of its engine."""

from msgspec import Struct

from appliance.protocol.commands import Ack, SetLogLevel, StartProfile, StopProfile
from appliance.protocol.plan import Admission, PageCopy, PageGrant, PageMove, Plan, Prefix
from appliance.protocol.request import Request, Sampling
from appliance.protocol.weights import (
    Broadcast,
    JoinGroup,
    LeaveGroup,
    ReleaseMemory,
    ResumeMemory,
)

_NO_REQUEST = Request(0, [], Sampling(0))


class Introduction(Struct, frozen=True):
    rank: int
    traits: dict[str, str]  # What all ranks must agree on.


class Welcome(Struct, frozen=True):
    store: str = ""  # A file, or a port of rank 0's machine.
    refusal: str = ""


class SlotOwner(Struct, frozen=True, array_like=True):
    """What a worker rank needs of an admission."""

    slot: int
    adapter_slot: int
    attn_dp_rank: int


class Step(Struct, frozen=True, tag=True, kw_only=True):
    """What the layers need of a plan. Tokens and true lengths follow from device to device."""

    slots: list[int]
    query_lens: list[int]
    seq_lens: list[int]
    num_decode_rows: int
    prefill_pages: list[list[int]]
    prefixes: list[Prefix]
    copies: list[PageCopy]
    restores: list[PageMove]
    grants: list[PageGrant]
    owners: list[SlotOwner]

    @classmethod
    def of(cls, plan: Plan) -> "Step":
        owners = [SlotOwner(a.slot, a.adapter_slot, a.attn_dp_rank) for a in plan.admissions]
        shared = {name: getattr(plan, name) for name in cls.__struct_fields__ if name != "owners"}
        return cls(owners=owners, **shared)

    def plan(self) -> Plan:
        admissions = [
            Admission(
                slot=owner.slot,
                request=_NO_REQUEST,
                seed=0,
                tokens=[],
                num_computed_tokens=0,
                is_resumed=False,
                adapter_slot=owner.adapter_slot,
                attn_dp_rank=owner.attn_dp_rank,
            )
            for owner in self.owners
        ]
        shared = {name: getattr(self, name) for name in self.__struct_fields__ if name != "owners"}
        return Plan(admissions=admissions, **shared)


class LoadAdapter(Struct, frozen=True, tag=True):
    slot: int
    offset: int
    values: bytes
    table: list[list[int]]


class CaptureGraphs(Struct, frozen=True, tag=True):
    rows: list[int]
    tokens: list[int]


class ResetGraphs(Struct, frozen=True, tag=True):
    recaptures: bool  # Otherwise they are freed.


class MoveExperts(Struct, frozen=True, tag=True):
    layer: int
    experts: list[int]  # Of each slot, on all ranks.


class SavePages(Struct, frozen=True, tag=True):
    moves: list[PageMove]


class Describe(Struct, frozen=True, tag=True):
    """Its acknowledgement carries a `Description`."""


class Description(Struct, frozen=True):
    sums: dict[str, int]  # Of its share of the first weights' whole tensors.
    page_bytes: int  # In host memory.


class CommitStagings(Struct, frozen=True, tag=True):
    stagings: list[int]


class DropStagings(Struct, frozen=True, tag=True):
    stagings: list[int]


class OpenStaging(Struct, frozen=True, tag=True):
    staging: int
    pages: list[int]


class PutPart(Struct, frozen=True, tag=True):
    """The rank's own part of a tensor. With no staging, it goes straight into the weights."""

    staging: int | None
    name: str
    data: bytes


class ReceiveParts(Struct, frozen=True, tag=True):
    staging: int
    call: Broadcast
    most_bytes: int


class ReadPart(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the bytes as they would be after a commit, or None."""

    name: str
    staging: int | None


class ReadPage(Struct, frozen=True, tag=True):
    slot: int


class WritePage(Struct, frozen=True, tag=True):
    slot: int
    data: bytes


# These are carried out in order, between two steps,
InTurn = (
    Step
    | LoadAdapter
    | CaptureGraphs
    | ResetGraphs
    | MoveExperts
    | SavePages
    | Describe
    | OpenStaging
    | CommitStagings
    | DropStagings
    | StartProfile
    | StopProfile
    | SetLogLevel
)
# and these begin in that order, each in a thread.
Aside = (
    JoinGroup
    | LeaveGroup
    | ReleaseMemory
    | ResumeMemory
    | PutPart
    | ReceiveParts
    | ReadPart
    | ReadPage
    | WritePage
)
Task = InTurn | Aside


class Order(Struct, frozen=True, tag=True):
    task: Task
    id: int | None = None  # Set if it must be acknowledged.


class Beat(Struct, frozen=True, tag=True):
    pass


OnLink = Order | Ack | Beat
