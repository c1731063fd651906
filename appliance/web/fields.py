"""Types of fields that both ports take."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field

T = TypeVar("T")


def printable(text: str) -> str:
    """Validates text that will show in logs and listings."""
    if not text.isprintable() or not text.strip():
        raise ValueError("it must be printable text on one line")
    return text


Text = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(printable)]
PerTensor = Annotated[list[T], Field(max_length=1 << 17, fail_fast=True)]  # In a weight update.
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]
MAX_UPLOAD_BYTES = (200 << 20) + (64 << 10)  # A file, and the form around it.
