"""What the families with recurrent layers have in common."""

from collections.abc import Collection

from appliance.config.errors import StartError
from appliance.config.model import DecoderSpec
from appliance.config.recurrent import RecurrentSpec
from appliance.models.families.family import Config
from appliance.protocol.plan import PAGE_SIZE


def layers_of_type(config: Config, wanted: str, known: Collection[str]) -> list[int]:
    """Returns the layers whose `layer_types` is `wanted`. Any type must be among `known`."""
    if unknown := set(config.layer_types) - {wanted, *known}:
        raise StartError(f"layers of the type {min(unknown)!r} are not supported")
    return [
        index for index in range(config.num_hidden_layers) if config.layer_types[index] == wanted
    ]


def with_recurrent(spec: DecoderSpec, mixer: RecurrentSpec, layers: list[int]) -> DecoderSpec:
    """Returns the spec with `mixer` in place of attention, in these layers."""
    if not 2 <= mixer.conv_width <= PAGE_SIZE:
        raise StartError(
            f"a convolution over {mixer.conv_width} tokens is not supported: 2 to {PAGE_SIZE} are"
        )
    if mixer.scan and mixer.scan.num_heads % mixer.scan.num_key_heads:
        raise StartError(
            f"the {mixer.scan.num_key_heads} key heads or groups must divide the "
            f"{mixer.scan.num_heads} recurrent heads: check config.json"
        )
    spec = spec.with_layers(layers, mixer=mixer)
    if not spec.attentions:
        raise StartError("a model with no attention in any layer is not supported")
    return spec
