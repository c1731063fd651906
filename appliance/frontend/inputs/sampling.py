"""From a request's sampling fields to values that are safe for the sampler."""

from typing import Any

from appliance.config.model import ModelInfo
from appliance.frontend.inputs.fields import SamplingDefaults, SamplingFields
from appliance.protocol.request import Sampling

_GREEDY_BELOW = 1e-6
_LARGEST = 1e9  # Of a bias, a temperature or a penalty's inverse: float32 stays finite.


def resolve_sampling(
    fields: SamplingFields, defaults: SamplingDefaults, model: ModelInfo
) -> Sampling:
    """The request's settings over the model's defaults, clamped. Lengths and seed come later."""

    def value(name: str) -> Any:
        return getattr(fields if name in fields.model_fields_set else defaults, name)

    temperature = value("temperature")
    top_k = value("top_k")
    stop_ids = () if fields.ignore_eos else (*model.end_ids, *fields.stop_token_ids)
    return Sampling(
        max_tokens=0,
        temperature=0.0 if temperature < _GREEDY_BELOW else min(temperature, _LARGEST),
        top_k=top_k if 0 < top_k < model.sampled_ids else 0,
        top_p=value("top_p"),
        min_p=value("min_p"),
        frequency_penalty=value("frequency_penalty"),
        presence_penalty=value("presence_penalty"),
        repetition_penalty=max(value("repetition_penalty"), 1 / _LARGEST),
        logit_bias={
            token: min(max(bias, -_LARGEST), _LARGEST)
            for token, bias in fields.logit_bias.items()
            if token < model.sampled_ids
        },
        stop_ids=frozenset(stop_ids),
    )
