"""What requests use up: tokens, and their cost at a model's prices. Money is always a `Decimal`."""

from decimal import Decimal

from msgspec import Struct

_PER_MILLION = Decimal("1e-6")


class Amount(Struct, frozen=True, array_like=True, gc=False):
    """A number of tokens, and their cost."""

    tokens: int = 0
    cost: Decimal = Decimal(0)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.cost + other.cost)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.cost - other.cost)

    def __mul__(self, times: int) -> "Amount":
        return Amount(self.tokens * times, self.cost * times)

    def fits(self, limit: "Amount") -> bool:
        return self.tokens <= limit.tokens and self.cost <= limit.cost

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(max(self.tokens, other.tokens), max(self.cost, other.cost))

    def at_most(self, other: "Amount") -> "Amount":
        return Amount(min(self.tokens, other.tokens), min(self.cost, other.cost))

    def count(self, unit: "Amount") -> int:
        """The number of whole units that fit in this amount."""
        count = self.tokens // unit.tokens
        if unit.cost and self.cost < unit.cost * count:
            count = int(self.cost // unit.cost)
        return max(count, 0)


NOTHING = Amount()
UNLIMITED = Amount(2**62, Decimal("Infinity"))


class Prices(Struct, frozen=True, array_like=True):
    """A model's prices, each for a million tokens."""

    input: Decimal = Decimal(0)
    cached_input: Decimal = Decimal(0)
    output: Decimal = Decimal(0)

    def cost(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Decimal:
        """The cost of a request. Its `cached_tokens` are a part of its `prompt_tokens`."""
        prompt = (prompt_tokens - cached_tokens) * self.input + cached_tokens * self.cached_input
        return (prompt + completion_tokens * self.output) * _PER_MILLION

    def upper_bound(self, prompt_tokens: int, completion_tokens: int) -> Amount:
        """The most that a request can use, however much of its prompt is cached."""
        prompt = prompt_tokens * max(self.input, self.cached_input)
        cost = (prompt + completion_tokens * self.output) * _PER_MILLION
        return Amount(prompt_tokens + completion_tokens, cost)


NO_PRICES = Prices()


def plain(money: Decimal) -> str:
    """A sum's digits, with no exponent and no trailing zeros."""
    return f"{money.normalize():f}"
