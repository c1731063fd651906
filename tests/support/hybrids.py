"""A small checkpoint of each family with recurrent layers, with awkward sizes."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.modeling_layers import MtpModel

from tests.support.families import (
    AWKWARD,
    EXPERTS,
    GRANITE,
    QWEN_EXPERTS,
    edit_config,
    edit_tensors,
)
from tests.support.models import Reference, new_tokenizer, randomize, save_model

LINEAR, FULL = "linear_attention", "full_attention"
CONV_LAYERS = {"layer_types": ["conv", FULL, "conv"]}
LFM3 = {
    "kind": "lfm3",
    "head_dim": 20,
    "num_hidden_layers": 4,
    "layer_types": ["conv", FULL, "sliding_attention", "conv"],
    "sliding_window": 21,
}
DELTA = {
    "head_dim": 24,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
SHARED_EXPERTS = QWEN_EXPERTS | {"shared_expert_intermediate_size": 26}
NEMOTRON = {
    "kind": "nemotron_h",
    "head_dim": 20,
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "M-M*EM",
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "ssm_state_size": 14,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "moe_shared_expert_intermediate_size": 26,
    "routed_scaling_factor": 1.5,
}
GRANITE_H = GRANITE | {
    "kind": "granitemoehybrid",
    "layer_types": [LINEAR, FULL, LINEAR],
    "mamba_n_heads": 8,
    "mamba_d_state": 14,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 26,
}
QWEN4 = DELTA | {
    "hc_count": 3,
    "hc_lowrank": 10,
    "indexer_n_heads": 14,  # With few, many blocks would tie at a score of 0.
    "indexer_head_dim": 26,
    "indexer_budget": 20,
}
NGRAMS = {
    "layer_types": [LINEAR, LINEAR, FULL],
    "ple_layer_ids": [1, 2],
    "ple_embed_dim": 30,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 5,
    "eos_token_id": 9,
}
HYBRIDS = {
    "lfm2": {"kind": "lfm2", "block_multiple_of": 10, "conv_bias": True} | CONV_LAYERS,
    "lfm2 moe": {"kind": "lfm2_moe", "num_dense_layers": 1, "routed_scaling_factor": 1.5}
    | CONV_LAYERS
    | QWEN_EXPERTS,
    "lfm3": LFM3,
    "qwen3.5": {"kind": "qwen3_5_text"} | DELTA,
    "qwen3.5 moe": {"kind": "qwen3_5_moe_text", "is_stacked": True} | DELTA | SHARED_EXPERTS,
    "qwen3-next": {"kind": "qwen3_next"} | DELTA | SHARED_EXPERTS,
    "qwen4": {"kind": "qwen4_text", "indexer_compress_ratio": 2} | QWEN4,
    "qwen4 moe": {"kind": "qwen4_moe_text", "is_stacked": True, "output_gate_type": "sigmoid"}
    | QWEN4
    | NGRAMS
    | SHARED_EXPERTS,
    "nemotron-h": NEMOTRON,
    "nemotron-h latent": NEMOTRON
    | {"hybrid_override_pattern": "ME*EM-", "moe_latent_size": 18, "time_step_limit": [0.4, 1.1]},
    "granite-h": GRANITE_H | EXPERTS,
    "granite-h dense": GRANITE_H
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


@torch.no_grad()
def remember_longer(model):
    """Makes heads forget at very different rates, so that tokens far back still matter."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))
        elif name.endswith("expert_bias"):
            tensor.normal_(0, 0.2)


def save_hybrid(folder, name, **changes):
    """Saves a family's small checkpoint, and returns its reference model."""
    return Reference(
        save_model(folder, adjust=remember_longer, **AWKWARD | HYBRIDS[name] | changes)
    )


def save_multimodal(folder, text_folder):
    """Saves a Qwen3.5 as it is published: under `model.language_model`, beside a tower."""
    text = AutoConfig.from_pretrained(text_folder)
    config = AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=VISION | {"out_hidden_size": text.hidden_size},
    )
    model = randomize(
        AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    )
    remember_longer(model)
    model.save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    return model


def add_mtp(folder, model):
    """Adds an MTP head under its published names, and returns its reference.

    The head has a copy of the model's first attention and of an MLP or MoE, each with its norm.
    """
    config = model.config
    if hasattr(config, "hc_count"):
        return _add_streams_mtp(folder, model)
    hidden = config.hidden_size
    index = config.layer_types.index(FULL)
    is_nemotron = config.model_type == "nemotron_h"
    head = deepcopy(model.model)
    if is_nemotron:
        copied = {f"backbone.layers.{index + i}.": f"mtp.layers.{i}." for i in range(2)}
        names = [f"layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")]
        names.append("layers.1.final_layernorm")
        edit_config(folder, num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E")
    else:
        copied = {f"model.layers.{index}.": "mtp.layers.0."}
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    final_norm = head.norm_f if is_nemotron else head.norm
    embedding_norm, state_norm = deepcopy(final_norm), deepcopy(final_norm)
    for norm in embedding_norm, state_norm, final_norm:
        norm.weight.data.normal_(1, 0.2)
    projection = torch.randn(hidden, 2 * hidden) / hidden**0.5
    weights = [
        embedding_norm.weight.data,
        state_norm.weight.data,
        projection,
        final_norm.weight.data,
    ]

    def add(tensors):
        for old, new in copied.items():
            tensors |= {k.replace(old, new): v.clone() for k, v in tensors.items() if old in k}
        tensors |= {f"mtp.{name}.weight": each for name, each in zip(names, weights, strict=True)}

    edit_tensors(folder, add)
    head.layers = head.layers[index : index + len(copied)]
    head.config.layer_types = config.layer_types[index : index + len(copied)]

    @torch.no_grad()
    def logits(tokens, drafts):
        states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        for length in range(len(drafts) + 1):
            embeddings = model.get_input_embeddings().weight[tokens[1:] + drafts[:length]]
            x = torch.cat([embedding_norm(embeddings), state_norm(states)], 1) @ projection.T
            out = head(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
            states = torch.cat([states, out[-1:]])
        return model.lm_head(states[-1])

    return logits


def _add_streams_mtp(folder, model):
    """Qwen4's head. `transformers` has one, and reads it from the folder by its own names."""
    hidden = model.config.hidden_size
    copied = {"model.layers.2.": "mtp.layers.0.", "model.hyper": "mtp.hyper"}

    def add(tensors):
        for old, new in copied.items():
            tensors |= {k.replace(old, new): v.clone() for k, v in tensors.items() if old in k}
        for part, size in ("embedding", hidden), ("hidden", model.config.hc_count * hidden):
            tensors[f"mtp.pre_fc_norm_{part}.weight"] = torch.randn(size) / 5
            tensors[f"mtp.fc_{part}.weight"] = torch.randn(hidden, hidden) / hidden**0.5

    edit_tensors(folder, add)
    edit_config(folder, num_mtp_layers=1, mtp_layer_types=["indexed_attention"])
    model = Reference(folder).model
    head = MtpModel.from_pretrained(model).layers[0]
    # A text model makes the masks and the RoPE for the head's layer.
    host = deepcopy(model.model)
    host.config.layer_types = ["indexed_attention"]
    host.layers = torch.nn.ModuleList([_HeadAsLayer(head)])
    host.hyper_connection_mixer = torch.nn.Identity()
    model.model.hyper_connection_mixer = torch.nn.Identity()
    mixer, head.hyper_connection_mixer = head.hyper_connection_mixer, torch.nn.Identity()

    @torch.no_grad()
    def logits(tokens, drafts):
        states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for length in range(len(drafts) + 1):
            host.layers[0].states = states
            out = host(torch.tensor([tokens[1:] + drafts[:length]]), use_cache=False)
            states = torch.cat([states, out.last_hidden_state[:, -1:]], dim=1)
        return model.lm_head(mixer(states[0, -1]))

    return logits


class _HeadAsLayer(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head
        self.states = None

    def forward(self, streams, position_embeddings, attention_mask, **_):
        embeddings = streams[..., : self.head.config.hidden_size]
        return self.head(embeddings, self.states, position_embeddings, attention_mask, None, None)
