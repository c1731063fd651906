"""A decoder of `transformers` as the runner sees it, and the trials that it must pass."""

import logging
import warnings
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from appliance.config.errors import StartError, first_line
from appliance.kernels.interface import Lora
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.paged_attention import PagedAttention
from appliance.models.transformers_backend.weights import TransformersWeights

log = logging.getLogger(__name__)
_UNSUPPORTED_OPTIONS = ("s_aux", "position_bias", "alibi", "attention_mask")
_PROBE_TOLERANCE = 0.02


class _IdentityBackbone(nn.Module):
    """A stand-in for a model's layers that returns its input, so that only the LM head runs."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return _BackboneOutput([inputs_embeds])

    @property
    def decoder(self) -> "_IdentityBackbone":
        return self


class _BackboneOutput(list[Tensor]):
    """Hidden states that can be read by index or by name, as those of `transformers` can."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class _AttentionCall(NamedTuple):
    """What a layer asks of attention."""

    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    window: int
    softcap: float
    unsupported_options: tuple[str, ...] = ()


class TransformersDecoder:
    """A `CausalLM`. A step's tokens go through the model as one sequence, with their positions."""

    def __init__(self, weights: TransformersWeights, env: ModelEnv) -> None:
        self.spec = spec = env.model
        self.attention_sinks: dict[int, Tensor | None] = {}
        self.allows_graphs = True
        self._current_pass = weights.current_pass
        self._model = model = weights.module
        self._lm_head = copy(model)
        self._lm_head._modules = model._modules | {model.base_model_prefix: _IdentityBackbone()}
        # The spec has no RoPE, since the model rotates its own queries and keys.
        self._attentions = [
            PagedAttention(attention, weights.params.in_layer(index), env)
            for index, attention in spec.attentions.items()
        ]
        self._max_length = len(env.rope_tables.get(None))
        weights.params.after_loading.append(self._probe)

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        embeddings: Tensor = self._model.get_input_embeddings()(ids)
        return embeddings

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        attentions = iter(self._attentions)

        def paged(
            q: Tensor, k: Tensor, v: Tensor, scaling: float | None = None, **_: Any
        ) -> Tensor:
            # The kernel scales by 1 / sqrt(head_dim), so the queries get any further factor.
            factor = scaling * q.shape[3] ** 0.5 if scaling else 1
            if abs(factor - 1) > 1e-6:
                q = q * factor
            qkv = torch.cat([heads[0].transpose(0, 1) for heads in (q, k, v)], 1).to(hidden.dtype)
            return next(attentions).forward(qkv.flatten(1).contiguous(), context)[None]

        self._current_pass.context = context
        positions = context.positions[: len(hidden)]
        return self._run_layers(hidden, positions, paged)

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        logits: Tensor = self._lm_head(inputs_embeds=hidden[None]).logits[0].float()
        return logits

    def _run_layers(self, x: Tensor, positions: Tensor, paged: Callable[..., Tensor]) -> Tensor:
        hidden: Tensor = self._model.base_model(
            inputs_embeds=x[None], position_ids=positions[None].long(), use_cache=False, paged=paged
        )[0][0]
        return hidden

    def _probe(self) -> None:
        """Refuses a model that would compute wrongly on our attention, by three trial passes.

        Each layer must attend once, as the config implies, and nothing else may mix tokens.
        """
        calls: list[_AttentionCall] = []

        def record(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            calls.append(self._describe_call(q, k, v, options))
            # This result depends on each token's own query and key alone.
            return (q + k.mean(1, keepdim=True)).transpose(1, 2).contiguous()

        ids = torch.tensor([0, 1, 2, 2, 2, 1, 2, 0], device=self._model.device)
        repeats = [7, 5, 6]  # Where the first three ids come again.
        try:
            # With ids as positions, equal ids must give equal hidden states.
            by_id = self._run_layers(self.embed(ids, None), ids, record).float()
            positions = torch.arange(len(ids), device=ids.device)
            ours = self._run_layers(self.embed(ids, None), positions, record).float()
            theirs = self._model.base_model(ids[None], use_cache=False, paged=record)[0][0]
            self.compute_logits(by_id.to(self._model.dtype), None)
        except Exception as error:  # Whatever its code does with what it did not expect.
            raise self._refusal(f"it fails on our attention ({first_line(error)[:120]})") from None
        if calls != 3 * self._expected_calls():  # Once for each pass.
            raise self._refusal("its layers do not attend as its config implies")
        if (by_id[:3] - by_id[repeats]).norm() > _PROBE_TOLERANCE * by_id[:3].norm():
            raise self._refusal("its tokens meet outside attention, or ignore their positions")
        if (ours - theirs).norm() > _PROBE_TOLERANCE * ours.norm():
            raise self._refusal(
                "it numbers its positions, or embeds its tokens, in a way of its own"
            )
        if ids.is_cuda and _waits_for_gpu(
            lambda: self._run_layers(self.embed(ids, None), positions, record)
        ):
            log.warning("The model's code waits for the GPU, so it runs without CUDA graphs")
            self.allows_graphs = False

    def _describe_call(
        self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> _AttentionCall:
        unsupported = [name for name in _UNSUPPORTED_OPTIONS if options.get(name) is not None]
        if not options["is_causal"]:
            unsupported.append("is_causal")
        window = options.get("sliding_window") or 0
        if window >= self._max_length and not self.spec.window:  # No request reaches past it.
            window = 0
        return _AttentionCall(
            num_heads=q.shape[1],
            num_kv_heads=k.shape[1],
            key_dim=k.shape[3],
            value_dim=v.shape[3],
            window=window,
            softcap=options.get("softcap") or 0,
            unsupported_options=tuple(unsupported),
        )

    def _expected_calls(self) -> list[_AttentionCall]:
        return [
            _AttentionCall(
                num_heads=attention.num_heads,
                num_kv_heads=attention.num_kv_heads,
                key_dim=attention.head_dim,
                value_dim=attention.head_dim,
                window=attention.window,
                softcap=attention.softcap,
            )
            for attention in self.spec.attentions.values()
        ]

    def _refusal(self, reason: str) -> StartError:
        return StartError(f"{type(self._model).__name__} is not supported: {reason}")


def _waits_for_gpu(function: Callable[[], object]) -> bool:
    """Whether a function that has run before still waits for the GPU, as no graph may."""
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False
