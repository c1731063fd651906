"""A small checkpoint of each family, with awkward sizes."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.models import ROWS, Reference, save_model, save_wrapped

AWKWARD = {
    "hidden_size": 72,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": None,
}
WINDOW = {"sliding_window": 21}
HYBRID = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.5,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
DEEPSEEK = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 16,
    "v_head_dim": 14,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.7},
}
GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 30}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 24,
    "final_logit_softcapping": 5.0,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": ROWS,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_MOE = GEMMA4_LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 22,
}
MINISTRAL3 = {
    "head_dim": 20,
    "rope_parameters": YARN
    | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
}
TINY_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
FAMILIES = {
    "torch-native llama": {"rename": ("TorchNativeLlamaForCausalLM", "llama")},
    "mistral": {"kind": "mistral"} | WINDOW,
    "qwen2 with windows": {"kind": "qwen2", "use_sliding_window": True} | HYBRID,
    "gemma2": {"kind": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}
    | GEMMA
    | HYBRID,
    "gemma3": {"kind": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    | GEMMA
    | HYBRID,
    "gemma4": {"kind": "gemma4_text", "hidden_size_per_layer_input": 0} | GEMMA4_LARGE,
    "gemma4 small": {"kind": "gemma4_text"} | GEMMA4_SMALL,
    "gemma4 moe": {"kind": "gemma4_text"} | GEMMA4_MOE,
    "gemma4 unified": {"kind": "gemma4_unified_text"} | GEMMA4_LARGE,
    "ministral3": {"kind": "ministral3"} | MINISTRAL3,
    "muse glimmer": {"wrapper": "muse_glimmer", "head_dim": 20, "layer_rope_theta": [1e4, 0, 1e4]}
    | HYBRID,
    "phi3": {"kind": "phi3", "partial_rotary_factor": 0.5} | WINDOW,
    "granite": {"kind": "granite"} | GRANITE,
    "stablelm": {"kind": "stablelm", "partial_rotary_factor": 0.5, "use_qkv_bias": True},
    "stablelm in parallel": {
        "kind": "stablelm",
        "partial_rotary_factor": 0.5,
        "use_parallel_residual": True,
        "qk_layernorm": True,
    },
    "olmo2": {"kind": "olmo2", "attention_bias": True},
    "smollm3": {"kind": "smollm3", "no_rope_layers": [1, 0, 1], "tie_word_embeddings": True},
    "smollm3 with windows": {
        "kind": "smollm3",
        "no_rope_layers": [0, 1, 0],
        "use_sliding_window": True,
    }
    | WINDOW,
    "xverse": {"rename": ("XverseForCausalLM", "xverse")},
    "xverse moe": {"rename": ("XverseMoeForCausalLM", "xverse")},
    "mixtral": {"kind": "mixtral"} | EXPERTS,
    "mixtral, stacked": {"kind": "mixtral", "is_stacked": True} | EXPERTS,
    "qwen2 moe": {
        "kind": "qwen2_moe",
        "shared_expert_intermediate_size": 26,
        "mlp_only_layers": [1],
    }
    | QWEN_EXPERTS,
    "qwen3 moe": {"kind": "qwen3_moe", "norm_topk_prob": True} | QWEN_EXPERTS,
    "qwen3 moe, stacked": {"kind": "qwen3_moe", "is_stacked": True} | QWEN_EXPERTS,
    "granite moe": {"kind": "granitemoe", "tie_word_embeddings": True} | EXPERTS | GRANITE,
    "deepseek v2 lite": {"kind": "deepseek_v2", "q_lora_rank": None} | DEEPSEEK,
    "deepseek v2": {"kind": "deepseek_v2", "q_lora_rank": 18, "topk_method": "group_limited_greedy"}
    | DEEPSEEK,
    "deepseek v3": {"kind": "deepseek_v3", "q_lora_rank": 18} | DEEPSEEK,
    "kimi k2": {"kind": "deepseek_v3", "rename": ("DeepseekV3ForCausalLM", "kimi_k2")}
    | DEEPSEEK
    | {"q_lora_rank": 18, "n_group": 1, "topk_group": 1},
    "kimi k2.5": {"wrapper": "kimi_k25", "q_lora_rank": 18} | DEEPSEEK,
    "glm-4.7-flash": {"kind": "glm4_moe_lite", "q_lora_rank": 18}
    | DEEPSEEK
    | {"mlp_layer_types": ["sparse", "dense", "sparse"], "rope_parameters": {"rope_theta": 1e4}},
    "minimax m2": {"kind": "minimax_m2", "head_dim": 20, "rotary_dim": 10} | EXPERTS,
    "gpt-oss": {"kind": "gpt_oss", "head_dim": 16, "rope_parameters": YARN | {"rope_theta": 1e4}}
    | EXPERTS
    | HYBRID,
}
BACKEND_FAMILIES = {
    "gpt2": {"kind": "gpt2", "scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 6},
    "opt": {"kind": "opt", "ffn_dim": 50, "num_key_value_heads": 6},
    "cohere": {"kind": "cohere", "logit_scale": 0.7},
    "starcoder2": {"kind": "starcoder2"} | WINDOW,
    "olmoe": {"kind": "olmoe", "intermediate_size": 48, "num_experts": 5, "num_experts_per_tok": 2},
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def save_family(folder, name, **changes):
    """Saves a family's small checkpoint, and returns its reference model."""
    options = AWKWARD | (FAMILIES | BACKEND_FAMILIES)[name] | changes
    rename = options.pop("rename", None)
    if wrapper := options.pop("wrapper", None):  # Around a tower that we lack.
        sizes = {"out_hidden_size": 64, "projector_hidden_size": 16, "projection_hidden_size": 16}
        save_wrapped(
            folder, wrapper, options, vision_config=TINY_TOWER, tie_word_embeddings=False, **sizes
        )
    else:
        save_model(folder, **options)
    reference = Reference(folder)
    if name == "xverse moe":
        edit_tensors(folder, lambda tensors: _add_xverse_experts(reference.model, tensors))
        edit_config(folder, num_experts=5, moe_top_k=2, num_shared_experts=2)
    if rename:
        edit_config(folder, architectures=[rename[0]], model_type=rename[1])
    return reference


def _add_xverse_experts(model, tensors):
    """Turns a Llama and its checkpoint into XVERSE-MoE, as its makers describe it.

    Each MLP becomes shared experts, plus the two routed experts with the highest softmax scores,
    each weighted by its score.
    """
    hidden = model.config.hidden_size
    width = model.config.intermediate_size
    for index, layer in enumerate(model.model.layers):
        at = f"model.layers.{index}.mlp."
        for name in [name for name in tensors if name.startswith(at)]:
            del tensors[name]
        tensors[at + "router.weight"] = torch.randn(5, hidden) / 5
        widths = {f"experts.{i}": width for i in range(5)} | {"shared_experts": 2 * width}
        for name, size in widths.items():
            for part in "gate", "up", "down":
                shape = (hidden, size) if part == "down" else (size, hidden)
                tensors[f"{at}{name}.{part}_proj.weight"] = torch.randn(shape) / 8

        def forward(x, at=at):
            def expert(module):
                gate, up, down = (
                    tensors[f"{at}{module}.{p}_proj.weight"] for p in ("gate", "up", "down")
                )
                return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

            scores = (x @ tensors[at + "router.weight"].T).softmax(-1)
            scores = scores * (scores >= scores.topk(2).values[..., 1:])
            routed = (scores[..., i, None] * expert(f"experts.{i}") for i in range(5))
            return expert("shared_experts") + sum(routed)

        layer.mlp.forward = forward
