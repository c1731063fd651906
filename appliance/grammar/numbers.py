"""Patterns for the JSON numbers between two bounds, which are compared digit by digit."""

import math
import sys
from decimal import Decimal
from itertools import groupby

from appliance.grammar.patterns import repeat

_ZERO = Decimal(0)
_ONE = Decimal(1)
_TEN = Decimal(10)
_INFINITY = Decimal("Infinity")
_SMALLEST = Decimal(repr(math.ulp(0)))
_LARGEST = Decimal(repr(sys.float_info.max))
# People write the numbers near such a bound with an exponent.
_SMALL_BOUND = Decimal("1e-3")
_LARGE_BOUND = Decimal("1e16")
# So many significant digits can write any float. Without a limit, a model may repeat 9 for ever.
_MAX_DIGITS = 17
_MAX_ZEROS = 322  # After the point. With one more, a digit under 5 could be read as zero.


def number_pattern(minimum: float | None, maximum: float | None, is_integer: bool) -> str:
    """The pattern for all numbers from `minimum` to `maximum`. None is no bound."""
    low = -_INFINITY if minimum is None else Decimal(repr(minimum))
    high = _INFINITY if maximum is None else Decimal(repr(maximum))
    unsigned = _integers if is_integer else _numbers
    options = []
    if high >= 0:
        options.append(unsigned(max(_ZERO, low), high))
    if low < 0:
        nearest = max(_ONE if is_integer else _ZERO, high.copy_negate())
        options.append("-" + unsigned(nearest, low.copy_negate()))
    return _either(options)


def _integers(low: Decimal, high: Decimal) -> str:
    """The unsigned integers from `low` to `high`."""
    return _positional(low, high, has_fraction=False)


def _numbers(low: Decimal, high: Decimal) -> str:
    """The unsigned numbers from `low` to `high`, with or without a fraction or an exponent."""
    options = _scientific(low, high)
    zeros = max(-high.adjusted(), 0)
    if low <= _SMALLEST < high and zeros <= _MAX_ZEROS:
        options.append(_near_zero(zeros, has_zero=low == 0))
        low = _ONE.scaleb(-zeros)
    return _either([_positional(low, high, has_fraction=True), *options])


def _near_zero(zeros: int, has_zero: bool) -> str:
    """The numbers below 1 with at least so many zeros after the point."""
    digits = "[1-9]" + repeat("[0-9]", 0, _MAX_DIGITS - 1)
    if has_zero:
        return f"0([.](0{{1,{_MAX_DIGITS}}}|{repeat('0', zeros, None)}{digits})){{0,1}}"
    return f"0[.]{repeat('0', zeros, _MAX_ZEROS)}({digits}|0[5-9])"


def _positional(low: Decimal, high: Decimal, has_fraction: bool) -> str:
    """The numbers without a sign or an exponent."""
    shortest = _num_integer_digits(low)
    longest = _num_integer_digits(high) if high.is_finite() else None
    if shortest == longest:
        return _between(_digits(low), _digits(high), shortest, has_fraction)
    options = [_between(_digits(low), None, shortest, has_fraction)]
    if longest is None or longest - shortest > 1:
        digits = repeat("[0-9]", shortest, None if longest is None else longest - 2)
        options.append("[1-9]" + digits + _between("", None, 0, has_fraction))
    if longest is not None:
        options.append(_between("1", _digits(high), longest, has_fraction))
    return _either(options)


def _scientific(low: Decimal, high: Decimal) -> list[str]:
    """The numbers with one digit before the point, and an exponent.

    Between ordinary bounds the mantissa must be in range by itself. Otherwise a model that wants
    to answer 7, on a scale up to 1, would be let in, and then be made to add an exponent.
    """
    is_extreme = any(
        _SMALLEST < bound <= _SMALL_BOUND or _LARGE_BOUND <= bound < _INFINITY
        for bound in (low, high)
    )
    min_mantissa = _ONE if is_extreme else max(low, _ONE)
    max_mantissa = _TEN if is_extreme else high
    low = max(low, _SMALLEST)
    high = min(high, _LARGEST)
    lowest = low.adjusted()
    highest = high.adjusted()
    # Only at the lowest and the highest exponent does a bound limit the mantissa.
    exponent_ranges = {(lowest, lowest), (lowest + 1, highest - 1), (highest, highest)}
    options = []
    for first, last in sorted(exponent_ranges):
        start = max(min_mantissa, Decimal(f"{low:f}e{-first}"))
        end = min(max_mantissa, Decimal(f"{high:f}e{-last}"))
        if first <= last and start <= end and start < _TEN:
            end_digits = _digits(end) if end < _TEN else None
            mantissa = _between(_digits(start), end_digits, 1, has_fraction=True)
            options.append(f"{mantissa}[eE]{_exponents(first, last)}")
    return options


def _exponents(first: int, last: int) -> str:
    options = []
    if first < 0:
        options.append("-0{0,1}" + _integers(Decimal(max(-last, 1)), Decimal(-first)))
    if last >= 0:
        options.append("[+]{0,1}0{0,1}" + _integers(Decimal(max(first, 0)), Decimal(last)))
    return _either(options)


def _between(low: str, high: str | None, before_point: int, has_fraction: bool) -> str:
    """The rest of a number that has so far equalled its bounds, given the rest of their digits.

    Zeros follow both, and `high` is None once the number is below it. `before_point` counts the
    digits that are still to come before the point, and is negative after it.
    """
    if not low and not high:
        digit = "[0-9]" if high is None else "0"
        if before_point < 0:
            return repeat(digit, 0, _MAX_DIGITS)
        fraction = f"([.]{repeat(digit, 1, _MAX_DIGITS)}){{0,1}}" if has_fraction else ""
        return repeat(digit, before_point, before_point) + fraction
    first = int(low[:1] or 0)
    last = 9 if high is None else int(high[:1] or 0)

    def bounds_after(digit: int) -> tuple[str, str | None]:
        next_low = low[1:] if digit == first else ""
        next_high = high[1:] if high is not None and digit == last else None
        return next_low, next_high

    options = []
    for (next_low, next_high), digits in groupby(range(first, last + 1), bounds_after):
        members = "".join(map(str, digits))
        after = _between(next_low, next_high, before_point - 1, has_fraction)
        options.append(f"[{members}]{after}")
    rest = ("[.]" if before_point == 0 else "") + _either(options)
    may_end = before_point <= 0 and not low
    return f"({rest}){{0,1}}" if may_end else rest


def _digits(number: Decimal) -> str:
    """A number's digits, without its sign, its point and any zeros at its end."""
    return f"{number.copy_abs():f}".replace(".", "").rstrip("0")


def _num_integer_digits(number: Decimal) -> int:
    return len(f"{number.copy_abs():f}".partition(".")[0])


def _either(options: list[str]) -> str:
    return f"({'|'.join(options)})" if len(options) > 1 else options[0]
