"""Makes an error name a field as the caller did."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fastapi.exceptions import RequestValidationError

from appliance.web.app import as_api_error
from appliance.web.errors import ApiError


@contextmanager
def rename_error_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrites an error from the block to name the caller's field. `names` maps ours to theirs."""
    try:
        yield
    except (ApiError, RequestValidationError) as cause:
        error = as_api_error(cause)
        param = error.param or ""
        field, _, inner_path = param.removeprefix("sampling_params.").partition(".")
        if field not in names:
            raise
        shown = names[field]
        innermost = inner_path.rpartition(".")[2]
        if innermost and not innermost.isdigit():
            shown += f", in {innermost}"
        error.message = error.message.replace(param, shown, 1)
        error.param = names[field]
        raise error from None
