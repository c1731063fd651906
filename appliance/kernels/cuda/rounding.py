"""Rounding of block and launch sizes on the host.

`triton.next_power_of_2` and `triton.cdiv` cost microseconds a call, which adds up over the launches
of a step. Launch code uses this function and `appliance.protocol.plan.cdiv` instead.
"""


def next_power_of_2(number: int) -> int:
    """Returns the smallest power of two that is not below a positive number."""
    return 1 << (number - 1).bit_length()
