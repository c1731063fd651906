"""The messages between rank 0 and the worker ranks of its engine."""

from msgspec import Struct, field

from appliance.protocol.commands import Ack, SetLogLevel, StartProfile, StopProfile
from appliance.protocol.graphs import GraphChoice
from appliance.protocol.plan import (
    Admission,
    PageCopy,
    PageGrant,
    PageMove,
    Plan,
    Prefix,
    Snapshot,
    Span,
    StateLoad,
)
from appliance.protocol.request import Request, Sampling
from appliance.protocol.weights import (
    Broadcast,
    JoinGroup,
    LeaveGroup,
    ReleaseMemory,
    ResumeMemory,
)

_NO_REQUEST = Request(0, [], Sampling(0))


class RendezvousRequest(Struct, frozen=True):
    """A worker rank's first message.

    This and the reply are encoded alike in all releases, so that nodes of two releases are told
    that they differ.
    """

    rank: int
    settings: dict[str, str] = field(name="traits")  # What all ranks must agree on.


class RendezvousReply(Struct, frozen=True):
    """Rank 0's answer, once all ranks have come or one has been refused."""

    store: str = ""  # Of torch.distributed: a file, or a port of rank 0's machine.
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
    snapshots: list[Snapshot]
    image_spans: list[Span]
    prefixes: list[Prefix]
    copies: list[PageCopy]
    restores: list[PageMove]
    state_loads: list[StateLoad]
    grants: list[PageGrant]
    owners: list[SlotOwner]
    graph: GraphChoice

    @classmethod
    def from_plan(cls, plan: Plan, graph: GraphChoice) -> "Step":
        owners = [
            SlotOwner(admission.slot, admission.adapter_slot, admission.attn_dp_rank)
            for admission in plan.admissions
        ]
        fields = {name: getattr(plan, name) for name in _PLAN_FIELDS}
        return cls(owners=owners, graph=graph, **fields)

    def to_plan(self) -> Plan:
        """A plan whose admissions have no request and no tokens, which only rank 0 reads."""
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
        return Plan(admissions=admissions, **{name: getattr(self, name) for name in _PLAN_FIELDS})


_PLAN_FIELDS = tuple(name for name in Step.__struct_fields__ if name not in ("owners", "graph"))


class ComputeLogits(Struct, frozen=True, tag=True):
    """Computes the rank's shard of the logits, for rows that follow from device to device."""

    slots: list[int]  # Of each row.


class LoadAdapter(Struct, frozen=True, tag=True):
    """Puts the rank's shard of a LoRA adapter into a slot, at `offset` in the arena."""

    slot: int
    offset: int
    values: bytes
    table: list[list[int]]
    changes_head: bool


class CaptureGraphs(Struct, frozen=True, tag=True):
    """Captures the CUDA graphs of these sizes."""

    decode_rows: list[int]
    prefill_tokens: list[int]


class ResetGraphs(Struct, frozen=True, tag=True):
    """Discards the CUDA graphs, whose tensors are about to move or have moved."""

    recaptures: bool  # Otherwise they are only freed.


class ResizePools(Struct, frozen=True, tag=True):
    """Gives each cache group's pool a new size, and so empties it."""

    num_pages: list[int]


class MoveExperts(Struct, frozen=True, tag=True):
    """Gives one layer a new expert map."""

    layer: int
    expert_map: list[int]


class SavePages(Struct, frozen=True, tag=True):
    """Starts to copy KV pages to host memory."""

    moves: list[PageMove]


class ReadPage(Struct, frozen=True, tag=True):
    """Asks for the rank's bytes of a page in host memory."""

    host_slot: int


class WritePage(Struct, frozen=True, tag=True):
    """Sets the rank's bytes of a page in host memory."""

    host_slot: int
    data: bytes


class ResizeHostPages(Struct, frozen=True, tag=True):
    """Takes or frees host memory, so that the rank has this many slots for KV pages."""

    num_slots: int


class ClearClipCount(Struct, frozen=True, tag=True):
    """Forgets the values that the rank's FP8 KV cache has clipped."""


class ReadClipCount(Struct, frozen=True, tag=True):
    """Asks how many values the rank's FP8 KV cache has clipped."""


class DescribeRank(Struct, frozen=True, tag=True):
    """Asks for a `RankDescription`."""


class RankDescription(Struct, frozen=True):
    """What rank 0 must know of a worker rank once that has loaded."""

    checksums: dict[str, int]  # Of those global tensors that fell to this rank to checksum.
    host_page_bytes: int


class OpenStaging(Struct, frozen=True, tag=True):
    """Opens a staging for a weight update, in these KV pages."""

    staging_id: int
    pages: list[int]


class CommitStagings(Struct, frozen=True, tag=True):
    """Copies these stagings into the weights. A later one's tensor wins."""

    staging_ids: list[int]


class DropStagings(Struct, frozen=True, tag=True):
    """Forgets these stagings."""

    staging_ids: list[int]


class PutShard(Struct, frozen=True, tag=True):
    """Stages the rank's shard of a tensor. With no staging, it goes straight into the weights."""

    staging_id: int | None
    name: str
    data: bytes


class ReceiveShards(Struct, frozen=True, tag=True):
    """Takes part in a trainer's broadcasts, and stages the rank's shard of each tensor."""

    staging_id: int
    broadcast: Broadcast
    max_bytes: int


class ReadShard(Struct, frozen=True, tag=True):
    """Asks for a shard's bytes as they would be after a commit, or None if the rank has none."""

    name: str
    staging_id: int | None


OrderedWeightTask = OpenStaging | CommitStagings | DropStagings
BackgroundWeightTask = JoinGroup | LeaveGroup | PutShard | ReceiveShards | ReadShard
ControlTask = (
    DescribeRank | ClearClipCount | ReadClipCount | StartProfile | StopProfile | SetLogLevel
)
RunnerTask = (
    Step
    | ComputeLogits
    | LoadAdapter
    | CaptureGraphs
    | ResetGraphs
    | ResizePools
    | MoveExperts
    | SavePages
)

# A rank runs these one after another, in the order of their sending.
OrderedTask = RunnerTask | OrderedWeightTask | ControlTask
# These may block. Each starts in that same order, and then runs in a thread beside the steps.
BackgroundTask = (
    BackgroundWeightTask | ReleaseMemory | ResumeMemory | ReadPage | WritePage | ResizeHostPages
)
Task = OrderedTask | BackgroundTask


class TaskMessage(Struct, frozen=True, tag=True):
    """A task on its way to a worker rank."""

    task: Task
    id: int | None = None  # Set if it must be acknowledged.


class LinkHeartbeat(Struct, frozen=True, tag=True):
    """A sign of life, which both ends of a link send."""


LinkMessage = TaskMessage | Ack | LinkHeartbeat
