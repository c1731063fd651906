"""Errors that are shown to the operator."""


class StartError(Exception):
    """An error that ends startup. The message is one sentence with the cause and the fix."""


class DiskFullError(StartError):
    """A model's files have no room."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
