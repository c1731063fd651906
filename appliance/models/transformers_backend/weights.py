"""Builds a model of `transformers` with our modules in it, and holds the table of its weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from appliance.config.errors import StartError, first_line
from appliance.config.model import ModelInfo, MoESpec
from appliance.layers.env import ModelEnv
from appliance.layers.parameters import Parameters
from appliance.models.decoder_weights import ATTENTION_SCALES
from appliance.models.files.config_json import config_from_json
from appliance.models.moe_checkpoints import respell, unstack_experts, unstacked_names
from appliance.models.transformers_backend.modules import (
    CurrentPass,
    FusedLinear,
    GatedMLP,
    LinearPart,
    QuantizedExperts,
    RMSNorm,
    StackedExperts,
)
from appliance.models.weight_table import NamedTensors, WeightTable

_ATTENTION_NAME = "appliance"
_SAVED_BUFFERS = (".attn.bias", ".attention.bias", "masked_bias", "inv_freq", "position_ids")


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """The attention that `transformers` calls. It delegates to the pass's `paged` argument."""
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    return options.pop("paged")(q, k, v, attention_mask=attention_mask, **options), None


class TransformersWeights(WeightTable):
    """A model of `transformers`, with its parameters under the names of `named_parameters`.

    `transformers` loads a 16-bit checkpoint itself, since it knows each one's old names. Our loader
    fills a quantized model.
    """

    def __init__(
        self, info: ModelInfo, params: Parameters, env: ModelEnv, *, reads_files: bool
    ) -> None:
        assert env.model.backend
        super().__init__(params, env.model.quantization)
        self.current_pass = CurrentPass()
        self._backend = env.model.backend
        self._moe: MoESpec | None = None  # If the table has each expert by itself.
        config = config_from_json(
            {k: v for k, v in info.config.items() if k != "quantization_config"}
        )
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if not model_class.is_backend_compatible():
            raise StartError(
                f"{model_class.__name__} is not supported: its attention cannot be replaced"
            )
        AttentionInterface.register(_ATTENTION_NAME, _attention)
        options = {"dtype": self.dtype, "attn_implementation": _ATTENTION_NAME}
        self._load = partial(_from_pretrained, model_class, info.folder, config=config, **options)
        is_loaded = reads_files and not self.quantization
        if is_loaded:
            self.module = self._load()
        else:  # Memory that is never written costs nothing.
            with torch.device("meta" if self.device.type == "meta" else "cpu"), no_init_weights():
                self.module = AutoModelForCausalLM.from_config(config, **options)
            self.module.tie_weights()
        self.module.eval().requires_grad_(requires_grad=False)
        loaded = self.module.state_dict() if is_loaded else {}
        first_name, _ = next(self.module.named_parameters())
        self.tensors[first_name] = torch.empty(0)  # It keeps its place, for stored versions.
        self._replace_modules(env)
        self._declare_the_rest()
        for name in loaded.keys() & self.tensors.keys():
            self.tensors[name].copy_(loaded[name])

    def table_name(self, name: str) -> str | None:
        for spelling in name, f"{self.module.base_model_prefix}.{name}", respell(name):
            if spelling in self.tensors:
                return spelling
        if name.endswith(_SAVED_BUFFERS + ATTENTION_SCALES):
            return None
        return respell(name) if self._moe and ".experts." in name else name

    def table_names(self, name: str) -> list[str]:
        table_name = self.table_name(name)
        return unstacked_names(table_name, self._moe) if table_name else []

    def table_tensors(self, name: str, tensor: Tensor) -> NamedTensors:
        if table_name := self.table_name(name):
            yield from unstack_experts(table_name, tensor, self._moe)

    def reread(self) -> NamedTensors | None:
        """Loads the checkpoint again, since `transformers` may rename and stack its tensors."""
        return None if self.quantization else iter(self._load().state_dict().items())

    def _replace_modules(self, env: ModelEnv) -> None:
        model = self.module
        for gemm in self._backend.gemms:
            fused = FusedLinear(gemm, self.params, env, self.current_pass)
            for index, (name, *_) in enumerate(gemm.modules):
                weight, bias = (self.tensors.get(f"{name}.{part}") for part in ("weight", "bias"))
                model.set_submodule(name, LinearPart(fused, index, weight, bias))
        for index, (name, moe) in enumerate(self._backend.experts.items()):
            if self.quantization:
                self._moe = moe
                experts: nn.Module = QuantizedExperts(
                    moe, self.params.child(name).in_layer(index), env
                )
            else:
                experts = StackedExperts(model.get_submodule(name), moe, env.kernels)
            model.set_submodule(name, experts)
        for name, module in list(model.named_modules()):
            for kind in RMSNorm, GatedMLP:
                if replacement := kind.replacing(module, env.kernels):
                    model.set_submodule(name, replacement)

    def _declare_the_rest(self) -> None:
        """Moves the rest of the model to the device. Only our loader needs its saved buffers."""
        first_names: dict[Tensor, str] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if tensor in first_names:
                self.tied_names[name] = first_names[tensor]
            elif isinstance(tensor, nn.Parameter) or self.quantization:
                first_names[tensor] = name
                tensor.data = self.params.add(name, *tensor.shape, dtype=tensor.dtype)
        self.module.to(self.device)


def _from_pretrained(model_class: Any, folder: str, **options: Any) -> Any:
    try:
        module, report = model_class.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **options
        )
    except Exception as error:  # Its loaders raise errors of many kinds.
        raise StartError(f"cannot read the weights in {folder}: {first_line(error)}") from None
    for key, problem in ("missing_keys", "lacks"), ("unexpected_keys", "has an unexpected"):
        if names := [name for name in report[key] if not name.endswith(_SAVED_BUFFERS)]:
            raise StartError(
                f"the checkpoint in {folder} {problem} {min(names)}: "
                "check that its files are complete and belong to its config.json"
            )
    return module
