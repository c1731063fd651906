"""Decides which draft tokens a step verifies: those that are expected to save time."""

from dataclasses import dataclass, field
from typing import NamedTuple

from appliance.config.engine import DraftingConfig
from appliance.protocol.plan import NO_TOKEN
from appliance.scheduler.ngram import AcceptanceRate, NgramProposer, initial_match_rates
from appliance.scheduler.sequence import Sequence

_TOLERANCE = 0.005  # The share of decoding's time that may be lost on drafts.
_MAX_CREDIT_STEPS = 8  # The most that earlier gains can pay for.
# A draft model's rate is learnt only from its drafts. So it starts high, and creeps back there.
_OPTIMISTIC_RATE = 0.9
_RATE_CREEP = 0.02
_FORCED_RATE = 0.9  # A grammar's text is certain, but the model may cut it into other tokens.


class _Candidate(NamedTuple):
    """A draft token that a step could verify."""

    chance: float  # That it is accepted, and so all before it.
    sequence: Sequence
    depth: int  # 1 for the first draft token.
    token: int  # NO_TOKEN if the draft model is to choose it.


class _Selection(NamedTuple):
    """How many of the best candidates to verify, and what the step should then take."""

    num_candidates: int
    seconds: float


@dataclass(slots=True)
class _Proposers:
    """Where one sequence's draft tokens come from."""

    ngram: NgramProposer | None = None
    model_rate: AcceptanceRate | None = None  # None once the draft model has missed a step.
    last_drafts: list[int] = field(default_factory=list)


class DraftPlanner:
    """Chooses draft tokens by their chance of acceptance and the measured cost of a row.

    Whatever the estimates, time is spent only while `credit` is positive. That grows by what
    accepted drafts save and by a tolerance, and shrinks by what all drafting costs.
    """

    def __init__(self, config: DraftingConfig) -> None:
        self.credit = _MAX_CREDIT_STEPS / 2 * config.costs.step[1]  # In seconds.
        self._config = config
        self._match_rates = initial_match_rates()
        self._proposers: dict[int, _Proposers] = {}  # By slot.
        self._seconds_per_token = 0.0  # Of the last step, had it been without drafts.

    def admit(self, sequence: Sequence) -> None:
        """Offline sequences get no drafts, nor do those that report hidden states or experts."""
        self._proposers.pop(sequence.slot, None)
        reports_positions = (
            sequence.next_hidden_state is not None or sequence.next_routed_experts is not None
        )
        if sequence.is_offline or reports_positions:
            return
        if self._config.has_model:
            proposers = _Proposers(model_rate=AcceptanceRate(_OPTIMISTIC_RATE, memory=12))
        else:
            proposers = _Proposers(ngram=NgramProposer(sequence.tokens, self._match_rates))
        self._proposers[sequence.slot] = proposers

    def choose(self, decodes: list[Sequence]) -> tuple[dict[Sequence, list[int]], bool]:
        """Returns a decode step's draft tokens, and whether the step updates the drafter."""
        costs = self._config.costs
        max_rows = len(costs.step) - 1
        proposers = {s: self._proposers[s.slot] for s in decodes if s.slot in self._proposers}
        if len(decodes) >= max_rows or self.credit <= 0:
            for each in proposers.values():
                each.model_rate = None
            self.credit += _TOLERANCE * costs.step[min(len(decodes), max_rows)]
            return {}, False

        updates_drafter = any(each.model_rate for each in proposers.values())
        candidates = [c for s, each in proposers.items() for c in self._candidates(s, each)]
        candidates.sort(key=lambda candidate: -candidate.chance)
        kv_seconds = costs.kv_token * sum(sequence.num_scheduled_tokens for sequence in decodes)
        selection = self._select(
            candidates, len(decodes), kv_seconds, updates_drafter=updates_drafter
        )

        plain_seconds = costs.step[len(decodes)] + kv_seconds
        self.credit = min(self.credit, _MAX_CREDIT_STEPS * plain_seconds)
        self.credit += (1 + _TOLERANCE) * plain_seconds - selection.seconds
        self._seconds_per_token = plain_seconds / len(decodes)
        drafts: dict[Sequence, list[int]] = {}
        for candidate in candidates[: selection.num_candidates]:
            drafts.setdefault(candidate.sequence, []).append(candidate.token)
        for sequence, each in proposers.items():
            each.last_drafts = drafts.get(sequence, [])
        return drafts, updates_drafter

    def record_result(self, sequence: Sequence, drafts: list[int], num_accepted: int) -> None:
        self.credit += num_accepted * self._seconds_per_token
        model_rate = self._proposers[sequence.slot].model_rate
        if drafts[0] == NO_TOKEN and model_rate:  # An n-gram proposer learns by itself.
            for index in range(min(num_accepted + 1, len(drafts))):
                model_rate.learn(is_accepted=index < num_accepted)

    def _select(
        self,
        candidates: list[_Candidate],
        num_decodes: int,
        kv_seconds: float,
        *,
        updates_drafter: bool,
    ) -> _Selection:
        """The number of candidates that gives most expected tokens a second."""
        costs = self._config.costs

        def forward_seconds(num_rows: int) -> float:
            drafter_seconds = costs.drafter_update[num_rows] if updates_drafter else 0.0
            return costs.step[num_rows] + kv_seconds + drafter_seconds

        best = _Selection(0, forward_seconds(num_decodes))
        best_rate = num_decodes / best.seconds
        expected_tokens = float(num_decodes)
        model_depth = 0
        spare_rows = len(costs.step) - 1 - num_decodes
        for number, candidate in enumerate(candidates[:spare_rows], 1):
            expected_tokens += candidate.chance
            kv_seconds += costs.kv_token * candidate.sequence.num_scheduled_tokens
            if candidate.token == NO_TOKEN:
                model_depth = max(model_depth, candidate.depth)
            seconds = forward_seconds(num_decodes + number)
            seconds += model_depth * costs.draft_token[num_decodes]
            if expected_tokens / seconds > best_rate:
                best = _Selection(number, seconds)
                best_rate = expected_tokens / seconds
        return best

    def _candidates(self, sequence: Sequence, proposers: _Proposers) -> list[_Candidate]:
        """The host knows only committed tokens, so its guesses must also cover those in flight."""
        num_in_flight = sequence.num_scheduled_tokens - len(sequence.tokens)
        room = sequence.max_computed_tokens - sequence.num_scheduled_tokens
        if num_in_flight:  # Drafts that reached the end would keep it out of the next step.
            room -= 1
        length = min(self._config.length, max(room, 0))

        forced = []
        if sequence.matcher and length:
            forced = sequence.matcher.forced(num_in_flight + length)
        guesses: list[tuple[int, float]] = []
        if len(forced) > num_in_flight:
            guesses = [(token, _FORCED_RATE) for token in forced]
        elif rate := proposers.model_rate:
            rate.chance += _RATE_CREEP * max(_OPTIMISTIC_RATE - rate.chance, 0)
            guesses = [(NO_TOKEN, rate.chance)] * length
            num_in_flight = 0  # The draft model runs on the device, which has them.
        elif proposers.ngram:
            guesses = proposers.ngram.guess(num_in_flight + length)

        if num_in_flight == 1 + len(proposers.last_drafts):
            num_in_flight = 1 + _num_agreeing(proposers.last_drafts, guesses)
        candidates = []
        chance = 1.0
        for depth, (token, own_chance) in enumerate(
            guesses[: num_in_flight + length], 1 - num_in_flight
        ):
            chance *= own_chance
            if depth > 0:
                candidates.append(_Candidate(chance, sequence, depth, token))
        return candidates


def _num_agreeing(drafts_in_flight: list[int], guesses: list[tuple[int, float]]) -> int:
    """Returns how many drafts in flight will be accepted, if the latest guesses are right.

    Those drafts are out of step if the step before them had one rejected. Drafts that counted on
    them would be too, and so would all later ones.
    """
    for index, (draft, (guess, _)) in enumerate(zip(drafts_in_flight, guesses, strict=False)):
        if draft not in (guess, NO_TOKEN):
            return index
    return len(drafts_in_flight)
