"""Runs a decoder of `transformers`, with its attention replaced by ours."""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
)

from appliance.config.errors import StartError, first_line
from appliance.config.model import DecoderSpec, ModelInfo
from appliance.kernels.interface import Kernels, Lora, Rotary
from appliance.layers.context import ForwardContext
from appliance.models.weight_table import Named, WeightTable

_ATTENTION = "appliance"
_UNLEARNT = ".attn.bias", ".attention.bias", "masked_bias", "inv_freq", "position_ids"
_UNKNOWN_TO_US = "s_aux", "position_bias", "alibi", "attention_mask"


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    return options.pop("paged")(q, k, v, attention_mask=attention_mask, **options), None


class TransformersWeights(WeightTable):
    """Under the names that the model's `named_parameters` gives."""

    def __init__(
        self, model: ModelInfo, dtype: torch.dtype, device: torch.device, is_read: bool = False
    ) -> None:
        super().__init__(dtype, device)
        config = AutoConfig.for_model(**deepcopy(model.config))
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if not kind.is_backend_compatible():
            raise StartError(f"{kind.__name__} is not supported: its attention cannot be replaced")
        AttentionInterface.register(_ATTENTION, _attention)
        options = {"dtype": dtype, "attn_implementation": _ATTENTION}
        self._load = partial(_read, kind, model.folder, config=config, **options)
        if is_read:
            self.module = self._load()
            for parameter in self.module.parameters():  # They may be mapped from the files.
                parameter.data = parameter.data.to(device, copy=True).contiguous()
            self.module.to(device)
        else:
            with device:
                self.module = AutoModelForCausalLM.from_config(config, **options)
        self.module.eval().requires_grad_(False)
        firsts: dict[Tensor, str] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if firsts.setdefault(parameter, name) == name:
                self.tensors[name] = parameter.data
            else:
                self.tied_names[name] = firsts[parameter]

    def table_name(self, name: str) -> str | None:
        whole = f"{self.module.base_model_prefix}.{name}"
        own = whole if whole in self.tensors else name
        return None if own not in self.tensors and name.endswith(_UNLEARNT) else own

    def reread(self) -> Named:
        """`transformers` may rename and stack the tensors of its files."""
        yield from self._load().state_dict().items()


def _read(kind: Any, folder: str, **options: Any) -> Any:
    try:
        module, found = kind.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **options
        )
    except Exception as error:  # Its loaders raise errors of many kinds.
        raise StartError(f"cannot read the weights in {folder}: {first_line(error)}") from None
    for key, fault in ("missing_keys", "lacks"), ("unexpected_keys", "has an unexpected"):
        if names := [name for name in found[key] if not name.endswith(_UNLEARNT)]:
            raise StartError(
                f"the checkpoint in {folder} {fault} {min(names)}: "
                "check that its files are complete and belong to its config.json"
            )
    return module


class _Passed(nn.Module):
    """Stands in for the layers, and for their output, so that the model runs only its head."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return _Output([inputs_embeds])

    @property
    def decoder(self) -> "_Passed":
        return self


class _Output(list[Tensor]):
    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class TransformersDecoder:
    """A `Network`. A step's tokens go through as one sequence, with their own positions."""

    def __init__(
        self, spec: DecoderSpec, weights: TransformersWeights, kernels: Kernels, positions: int
    ) -> None:
        self.spec = spec
        self.attention_sinks: list[Tensor | None] = [None] * spec.num_layers
        self._model = model = weights.module
        self._head = copy(model)
        self._head._modules = model._modules | {model.base_model_prefix: _Passed()}
        self._kernels = kernels
        still = torch.tensor([1.0, 0.0], device=model.device)  # It turns its own keys.
        self._rotary = Rotary(still.repeat(positions, 1))
        self._probe()

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        embeddings: Tensor = self._model.get_input_embeddings()(ids)
        return embeddings

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        layers, dim = iter(enumerate(context.layer_caches)), self.spec.layers[0].mixer.head_dim

        def paged(
            q: Tensor, k: Tensor, v: Tensor, scaling: float | None = None, **_: Any
        ) -> Tensor:
            index, (batch, kv) = next(layers)
            if scaling and abs((factor := scaling * dim**0.5) - 1) > 1e-6:
                q = q * factor
            heads = torch.cat([q, k, v], 1)[0].transpose(0, 1).flatten(1).to(x.dtype)
            self._kernels.rope_and_store_kv(heads.contiguous(), self._rotary, batch, kv)
            context.attend(index)
            return batch.attended[None, : len(x)]

        return self._run(x, context.layer_caches[0].batch.positions[: len(x)], paged)

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None]).logits[0].float()
        return logits

    def _run(self, x: Tensor, positions: Tensor, paged: Callable[..., Tensor]) -> Tensor:
        hidden: Tensor = self._model.base_model(
            inputs_embeds=x[None], position_ids=positions[None].long(), use_cache=False, paged=paged
        )[0][0]
        return hidden

    def _probe(self) -> None:
        """Each layer must attend once, as the config implies; and tokens must meet nowhere else."""
        spec, attention, calls = self.spec, self.spec.layers[0].mixer, list[tuple[Any, ...]]()

        def record(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            unknown = [name for name in _UNKNOWN_TO_US if options.get(name) is not None]
            unknown += [] if options["is_causal"] else ["is_causal"]
            window, cap = (options.get(name) or 0 for name in ("sliding_window", "softcap"))
            is_reached = spec.window or window < len(self._rotary.angles)
            calls.append(
                (q.shape[1], *k.shape[1::2], v.shape[3], window * bool(is_reached), cap, *unknown)
            )
            return (q + k.mean(1, keepdim=True)).transpose(1, 2).contiguous()

        ids = torch.tensor([0, 1, 2, 2, 2, 1, 2, 0], device=self._model.device)
        try:
            hidden = self._run(self.embed(ids, None), ids, record).float()
            embeddings, in_order = self.embed(ids, None), torch.arange(len(ids), device=ids.device)
            ours = self._run(embeddings, in_order, record).float()
            theirs = self._model.base_model(ids[None], use_cache=False, paged=record)[0][0]
            self.compute_logits(hidden.to(self._model.dtype), None)
        except Exception as error:  # Whatever its code does with what it did not expect.
            raise self._refusal(f"it fails on our attention ({first_line(error)[:120]})") from None
        shape = attention.num_heads, attention.num_kv_heads, attention.head_dim, attention.head_dim
        expected = [(*shape, layer.mixer.window, attention.softcap) for layer in spec.layers]
        if calls != 3 * expected:
            raise self._refusal("its layers do not attend as its config implies")
        if (hidden[:3] - hidden[[7, 5, 6]]).norm() > 0.02 * hidden[:3].norm():
            raise self._refusal("its tokens meet outside attention, or ignore their positions")
        if (ours - theirs).norm() > 0.02 * ours.norm():
            raise self._refusal(
                "it numbers its positions, or embeds its tokens, in a way of its own"
            )

    def _refusal(self, reason: str) -> StartError:
        return StartError(f"{type(self._model).__name__} is not supported: {reason}")
