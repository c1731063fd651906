"""The decoder's weight table, which knows the ways that checkpoints spell their names."""

import re

from torch import Tensor

from appliance.config.model import EMBEDDING, HEAD, DecoderSpec
from appliance.config.streams import NGRAM_LOOKUP, NgramSpec
from appliance.config.weight_files import decoder_name, is_in_tower
from appliance.layers.parameters import Parameters
from appliance.models.moe_checkpoints import respell, unstack_experts, unstacked_names
from appliance.models.ngram_checkpoints import ngram_names, ngram_tensors
from appliance.models.weight_table import NamedTensors, WeightTable

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_SAVED_BUFFERS = ("rotary_emb.inv_freq", "embeddings.position_ids")  # Old files have them.
# These tensors are no weights. `kv_scales.py` reads those that an FP8 KV cache needs.
ATTENTION_SCALES = tuple(
    f".{part}_{kind}" for part in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")
)
_UNUSED = _SAVED_BUFFERS + ATTENTION_SCALES


def layer_of(name: str) -> int | None:
    """Returns the index of the layer that a checkpoint's tensor is named after, if any."""
    found = _LAYER.match(name)
    return int(found[1]) if found else None


class DecoderWeights(WeightTable):
    """The parameters of a `Decoder`, and of its tower if it has one."""

    def __init__(
        self,
        spec: DecoderSpec,
        params: Parameters,
        *,
        generates: bool = True,
        tower: WeightTable | None = None,
    ) -> None:
        super().__init__(params, spec.quantization)
        self.spec = spec
        self.tower = tower
        self._moe = spec.moe
        self._generates = generates
        if f"{EMBEDDING}.weight" in self.tensors and f"{HEAD}.weight" not in self.tensors:
            self.tied_names[f"{HEAD}.weight"] = f"{EMBEDDING}.weight"
        if tower:
            self.tensors.update(tower.tensors)

    def table_name(self, name: str) -> str | None:
        if self.tower and (tower_name := self.tower.table_name(name)):
            return None if tower_name.endswith(_UNUSED) else tower_name
        if self.spec.has_towers and is_in_tower(name):
            return None
        name = self.spec.our_name(decoder_name(name))
        if self._is_unused(name):
            return None
        return respell(name) if self._moe else name

    def table_names(self, name: str) -> list[str]:
        table_name = self.table_name(name)
        if table_name and (ngrams := self._ngrams_of(table_name)):
            return ngram_names(table_name, ngrams)
        return unstacked_names(table_name, self._moe) if table_name else []

    def table_tensors(self, name: str, tensor: Tensor) -> NamedTensors:
        table_name = self.table_name(name)
        if table_name and (ngrams := self._ngrams_of(table_name)):
            yield from ngram_tensors(table_name, tensor, ngrams)
        elif table_name:
            yield from unstack_experts(table_name, tensor, self._moe)

    def _ngrams_of(self, name: str) -> NgramSpec | None:
        """Returns the spec of the table of n-grams that a tensor belongs to, if any."""
        layer = layer_of(name) if f".{NGRAM_LOOKUP}." in name else None
        return None if layer is None else self.spec.ngram_layers.get(layer)

    def _is_unused(self, name: str) -> bool:
        spec = self.spec
        mtp_layers = range(spec.num_layers, spec.num_layers + spec.num_mtp_layers)
        return (
            name.endswith(_UNUSED)
            or name.removeprefix("model.").startswith(spec.ignored_prefixes)
            or (name == f"{HEAD}.weight" and not self._generates)
            or layer_of(name) in mtp_layers
        )
