"""Decides which drafts a step verifies: those that are expected to save time, and no others."""

from dataclasses import dataclass
from typing import NamedTuple

from appliance.config.engine import DraftingConfig
from appliance.protocol.plan import NO_TOKEN
from appliance.scheduler.ngram import Lookup, Odds, first_odds
from appliance.scheduler.sequence import Sequence

_TOLERANCE = 0.005  # The share of decoding's time that may be lost on drafts.
_SAVINGS = 8  # The most that earlier gains can pay for, in steps.
# A draft model's odds are learnt only from its drafts. So they start high, and creep back there.
_HOPE, _CREEP = 0.9, 0.02
_FORCED_CHANCE = 0.9  # The text is certain, but the model may cut it into other tokens.


class _Offer(NamedTuple):
    chance: float  # That it is accepted, and so all before it.
    sequence: Sequence
    depth: int
    token: int  # NO_TOKEN if the draft model is to choose it.


@dataclass(slots=True)
class _Seat:
    lookup: Lookup | None
    model: Odds | None  # None once the draft model has missed one of the sequence's steps.


class DraftPlanner:
    """Whatever the estimates, time is spent only while `credit` is positive. It grows by what
    accepted drafts save and by the tolerance, and shrinks by what all drafting costs."""

    def __init__(self, config: DraftingConfig) -> None:
        self.credit = _SAVINGS / 2 * config.costs.step[1]
        self._config = config
        self._match_odds = first_odds()
        self._seats: dict[int, _Seat] = {}
        self._token_worth = 0.0

    def seat(self, sequence: Sequence) -> None:
        """Rows of batches get no drafts, nor do sequences that report states or experts."""
        self._seats.pop(sequence.slot, None)
        if not sequence.is_offline and sequence.tap_next is None and sequence.route_next is None:
            has_model = self._config.has_model
            self._seats[sequence.slot] = _Seat(
                None if has_model else Lookup(sequence.tokens, self._match_odds),
                Odds(_HOPE, memory=12) if has_model else None,
            )

    def choose(self, rows: list[Sequence]) -> tuple[dict[Sequence, list[int]], bool]:
        """For a step that only decodes: the drafts, and whether the draft model keeps up."""
        costs, count = self._config.costs, len(rows)
        seats = {s: self._seats[s.slot] for s in rows if s.slot in self._seats}
        if count >= len(costs.step) - 1 or self.credit <= 0:
            for seat in seats.values():
                seat.model = None
            self.credit += _TOLERANCE * costs.step[min(count, len(costs.step) - 1)]
            return {}, False
        is_fed = any(seat.model for seat in seats.values())
        context = costs.context * sum(sequence.scheduled for sequence in rows)
        plain = costs.step[count] + context
        offers = [offer for item in seats.items() for offer in self._offers(*item)]
        offers.sort(key=lambda offer: -offer.chance)

        spent, taken = plain + is_fed * costs.feed[count], 0
        best, tokens, levels = count / spent, float(count), 0
        for size, offer in zip(range(count + 1, len(costs.step)), offers, strict=False):
            tokens += offer.chance
            context += costs.context * offer.sequence.scheduled
            levels = max(levels, offer.depth) if offer.token == NO_TOKEN else levels
            seconds = costs.step[size] + context + is_fed * costs.feed[size]
            seconds += levels * costs.level[count]
            if tokens / seconds > best:
                best, spent, taken = tokens / seconds, seconds, size - count
        self.credit = min(self.credit, _SAVINGS * plain) + (1 + _TOLERANCE) * plain - spent
        self._token_worth = plain / count
        chains: dict[Sequence, list[int]] = {}
        for offer in offers[:taken]:
            chains.setdefault(offer.sequence, []).append(offer.token)
        return chains, is_fed

    def settle(self, sequence: Sequence, drafts: list[int], accepted: int) -> None:
        self.credit += accepted * self._token_worth
        seat = self._seats[sequence.slot]
        if drafts[0] == NO_TOKEN and seat.model:  # A lookup learns by itself.
            for index in range(min(accepted + 1, len(drafts))):
                seat.model.learn(index < accepted)

    def _offers(self, sequence: Sequence, seat: _Seat) -> list[_Offer]:
        """The host knows only committed tokens, so its guesses must also cover those in flight."""
        unseen = sequence.scheduled - len(sequence.tokens)
        # With overlap, drafts that reached the end would keep the sequence out of the next step.
        room = max(sequence.last_end - sequence.scheduled - bool(unseen), 0)
        length = min(self._config.length, room)
        forced = sequence.matcher.forced(unseen + length) if sequence.matcher and length else []
        if len(forced) > unseen:
            guesses = [(token, _FORCED_CHANCE) for token in forced]
        elif seat.model:
            seat.model.chance += _CREEP * max(_HOPE - seat.model.chance, 0)
            guesses, unseen = [(NO_TOKEN, seat.model.chance)] * length, 0
        else:
            guesses = seat.lookup.guess(unseen + length) if seat.lookup else []
        offers, chance = [], 1.0
        for depth, (token, odds) in enumerate(guesses, 1 - unseen):
            chance *= odds
            if depth > 0:
                offers.append(_Offer(chance, sequence, depth, token))
        return offers
