class StartError(Exception):
    """Ends the start. The message is one sentence that names the fault and its mend."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
