"""The recurrent kernels against the reference, over several steps of a few sequences."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from appliance.config.cache_groups import RecurrentStateSpec, StateLimits
from appliance.config.recurrent import GatedDeltaSpec, Mamba2Spec, ScanShape, ShortConvSpec
from appliance.kernels import reference
from appliance.kernels.buffers import PagedBatch
from appliance.kernels.interface import Norm, locate
from appliance.kernels.recurrent import Columns, ScanInputs, ScanWeights
from appliance.protocol.plan import Plan, Snapshot, StateLoad
from appliance.runner.recurrent_states import RecurrentStates
from tests.kernels.states import DEVICE, ON_GPU, assert_near, gpu_only, int32_tensor, randn

cuda = pytest.importorskip("appliance.kernels.cuda")

BOUND = 2e-2 if ON_GPU else 1e-4
SMALL = ScanShape(num_heads=2, num_key_heads=1, key_dim=10, value_dim=34)
SPECS = [
    ShortConvSpec(conv_channels=70, conv_width=7, bias=True),
    GatedDeltaSpec(scan=SMALL, conv_width=4),
    Mamba2Spec(scan=SMALL._replace(value_dim=6), conv_width=4, min_time_step=0.3, max_time_step=1),
    *gpu_only(
        GatedDeltaSpec(scan=ScanShape(32, 16, 128, 128), conv_width=4),
        Mamba2Spec(scan=ScanShape(64, 8, 128, 64), conv_width=4),
        Mamba2Spec(scan=ScanShape(16, 1, 256, 64), conv_width=4),
    ),
]
SNAPSHOT_PAGES = {(0, 16): 1, (0, 96): 2, (1, 16): 3, (2, 32): 4}  # By slot and length.
MAX_ROWS, MAX_TOKENS = 9, 128


class Device:
    """One layer's states, and a batch that is filled by hand."""

    def __init__(self, spec, kernels, max_drafts):
        self.spec = spec
        self.slots = SimpleNamespace(pages=int32_tensor([[0] * 8] * 3))
        for (slot, length), page in SNAPSHOT_PAGES.items():
            self.slots.pages[slot, length // 16 - 1] = page
        by_row = {name: int32_tensor([0] * MAX_ROWS) for name in ("slots", "ends")}
        by_token = {name: int32_tensor([0] * MAX_TOKENS) for name in ("positions", "locations")}
        self.batch = SimpleNamespace(**by_row, **by_token)
        group = RecurrentStateSpec(
            layers=(0,), mixer=spec, max_drafts=max_drafts, limits=StateLimits()
        )
        paged = PagedBatch(self.slots, self.batch, len(SNAPSHOT_PAGES))
        self.states = RecurrentStates(group, kernels, paged, range(1))
        self.states.pool.fill_(torch.nan)  # An earlier owner's.
        self.state = self.states.layer_states[0]

    def step(self, rows, seed, num_padding=0, are_keys_alike=False, is_interleaved=False):
        """`rows` are (slot, length after the step, tokens). Returns the real tokens' outputs."""
        plan = self._fill_batch(rows)
        is_mixed = bool(plan.prefill_pages)
        num_decode_rows = plan.num_single_token_rows + (0 if is_mixed else num_padding)
        self.states.plan(plan, num_decode_rows, is_mixed=is_mixed)

        spec = self.spec
        channels = spec.conv_channels
        torch.manual_seed(0)
        weight, bias = randn(channels, 1, spec.conv_width), randn(channels)
        heads = spec.scan.num_heads if spec.scan else 1
        rates = torch.linspace(-5, 0, heads, device=DEVICE)
        step_bias, skip = randn(2, heads, dtype=torch.float32)
        torch.manual_seed(seed)
        projected = randn(plan.num_tokens + num_padding, channels + 2 * heads)
        if are_keys_alike:
            projected[:] = projected[0].clone()
        x, decays, strengths = projected.split([channels, heads, heads], dim=1)
        recurrence = self.states.recurrence
        columns = None
        if is_interleaved:
            runs = int32_tensor(range(channels)).view(-1, 2 if spec.scan == SMALL else 128)
            columns = Columns(runs.flip(0).flatten(), runs.shape[1])
            decays, strengths = projected[:, channels:].unflatten(1, (2, -1)).chunk(2, dim=2)
        out = recurrence.conv(x, weight, bias, self.state, columns)
        if isinstance(spec, GatedDeltaSpec):
            weights = ScanWeights(rates, step_bias, None)
            out = recurrence.scan(ScanInputs(out, decays, strengths), weights, self.state)
        elif isinstance(spec, Mamba2Spec):
            weights = ScanWeights(rates, step_bias, skip)
            out = recurrence.scan(ScanInputs(out, decays, None), weights, self.state)
        return out[: plan.num_tokens]

    def _fill_batch(self, rows):
        slots, ends, counts = map(list, zip(*rows, strict=True))
        plan = Plan(slots=slots, seq_lens=ends, query_lens=counts)
        plan.prefill_pages = [[] for count in counts if count > 1]
        for tensor in vars(self.batch).values():
            tensor.zero_()
        self.batch.slots[: len(rows)] = int32_tensor(slots)
        self.batch.ends[: len(rows)] = int32_tensor(ends)
        for row, ((slot, end, count), stop) in enumerate(
            zip(rows, accumulate(counts), strict=True)
        ):
            positions = int32_tensor(range(end - count, end))
            self.batch.positions[stop - count : stop] = positions
            self.batch.locations[stop - count : stop] = locate(self.slots, slot, positions)
            lengths = range(end - count + 1, end + 1) if count > 1 else ()
            plan.snapshots += [Snapshot(row, n) for n in lengths if (slot, n) in SNAPSHOT_PAGES]
        return plan


def drafts(slot, first_end, count):
    return [(slot, first_end + depth, 1) for depth in range(1 + count)]


def assert_same_steps(actual, expected, steps, **options):
    for seed, rows in enumerate(steps):
        outputs = [device.step(rows, seed, 2, **options) for device in (actual, expected)]
        assert_near(*outputs, BOUND)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.module_name} {spec.conv_channels}")
def test_prefills_decodes_drafts_and_snapshots(spec):
    actual, expected = (Device(spec, kernels, max_drafts=3) for kernels in (cuda, reference))
    steps = [
        [(2, 1, 1), (0, 15, 15), (1, 13, 13)],
        [(1, 14, 1), (0, 101, 86), (2, 3, 2)],  # A snapshot cuts its first tile to one token.
        [*drafts(1, 15, 3), *drafts(0, 102, 2)],
        [*drafts(1, 18, 3), (0, 103, 1)],  # Two drafts were accepted, past a snapshot, and none.
        [(1, 22, 1), (2, 32, 29)],
    ]
    assert_same_steps(actual, expected, steps)
    for (_, length), page in SNAPSHOT_PAGES.items():
        for device in actual, expected:
            device.states.load([StateLoad(0, page, length)])
        assert_same_steps(actual, expected, [[(0, length + 1, 1)]])
    assert actual.states.pool[0].isnan().all()


def test_without_drafts_and_with_a_repeated_token():
    actual, expected = (Device(SPECS[-3 if ON_GPU else 1], k, 0) for k in (cuda, reference))
    steps = [[(1, 15, 15), (2, 70, 70)], [(2, 71, 1), (1, 16, 1)], [(1, 17, 1)]]
    assert_same_steps(actual, expected, steps, are_keys_alike=True)


def test_inputs_that_are_interleaved_by_key_head():
    actual, expected = (Device(SPECS[-3 if ON_GPU else 1], k, 1) for k in (cuda, reference))
    steps = [[(1, 20, 20)], drafts(1, 21, 1), [(1, 23, 1)]]
    assert_same_steps(actual, expected, steps, is_interleaved=True)


def test_gated_norm_with_its_gate_in_parts():
    x, gate = randn(3, 84), randn(3, 3, 50)[:, :, 22:]
    norm = Norm(randn(14), 1e-5)
    assert_near(
        *(k.gated_norm(x, gate, norm, 14, gating="norm, then silu") for k in (cuda, reference))
    )


@pytest.mark.parametrize(
    ("width", "group_size", "weight_size", "gating"),
    [
        (42, 14, 14, "norm, then silu"),
        (42, 14, 14, "norm, then sigmoid"),
        (60, 30, 60, "silu, then norm"),
        (3000, 3000, 3000, "silu, then norm"),
    ],
)
def test_gated_norm(width, group_size, weight_size, gating):
    torch.manual_seed(0)
    x, gate = randn(3, width), randn(3, 2 * width)[:, width:]
    norm = Norm(randn(weight_size), 1e-5)
    assert_near(
        *(k.gated_norm(x, gate, norm, group_size, gating=gating) for k in (cuda, reference))
    )
