"""Types of fields that both ports take."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field

T = TypeVar("T")


def printable(text: str) -> str:
    if not text.isprintable() or not text.strip():
        raise ValueError("it must be printable text on one line")
    return text


Text = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(printable)]
Announced = Annotated[list[T], Field(max_length=1 << 17, fail_fast=True)]  # One for each tensor.
