"""A model family: how to turn one architecture's config into a spec."""

from collections.abc import Callable
from typing import Any, NamedTuple

from appliance.config.media import MediaSpec
from appliance.config.model import ModelSpec

Config = Any  # A `transformers.PretrainedConfig`, whose attributes differ by family.


class Family(NamedTuple):
    """How to read the config of one architecture."""

    model_type: str  # Names the class in `transformers` that reads the config.
    describe: Callable[[Config], ModelSpec]
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict  # Makes config.json fit that class.
    media: MediaSpec | None = None
