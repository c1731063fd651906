"""Chooses the sampling parameters of requests that set none."""

from typing import Any

from pydantic import ValidationError

from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.frontend.inputs.fields import SamplingDefaults


def read_sampling_defaults(generation_config: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The defaults of a generation_config.json, overridden by --preferred-sampling-params."""
    known = SamplingDefaults.model_fields.keys()
    if unknown := sorted(settings.preferred_sampling_params.keys() - known):
        raise StartError(
            f"--preferred-sampling-params cannot set {unknown[0]}: it takes {', '.join(known)}"
        )
    defaults = {}
    if settings.sampling_defaults == "model":
        defaults = {name: generation_config[name] for name in known if name in generation_config}
        if generation_config.get("do_sample") is False:
            defaults["temperature"] = 0.0
    defaults |= settings.preferred_sampling_params
    try:
        return SamplingDefaults(**defaults).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        raise StartError(
            f"the default {first['loc'][0]} is {first['input']!r} ({first['msg']}): "
            "set it with --preferred-sampling-params"
        ) from None
