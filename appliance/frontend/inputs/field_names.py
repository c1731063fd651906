"""Makes an error name a field as the caller did."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fastapi.exceptions import RequestValidationError

from appliance.web.app import as_api_error
from appliance.web.errors import ApiError


@contextmanager
def rename_error_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Puts the caller's name for a field, which `names` gives for ours, into any error."""
    try:
        yield
    except (ApiError, RequestValidationError) as cause:
        error = as_api_error(cause)
        param = error.param or ""
        head, _, inside = param.removeprefix("sampling_params.").partition(".")
        if head not in names:
            raise
        last = inside.rpartition(".")[2]
        shown = f"{names[head]}, in {last}" if last and not last.isdigit() else names[head]
        error.message, error.param = error.message.replace(param, shown, 1), names[head]
        raise error from None
