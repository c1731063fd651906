"""Small checkpoints of encoders, with the modules of sentence-transformers."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModel

from tests.support.models import randomize, save_model

ENCODERS = {
    "modernbert": {"num_hidden_layers": 4, "local_attention": 10}
    | dict.fromkeys(["pad_token_id", "cls_token_id", "sep_token_id"], 1),
    "gemma3_text": {  # EmbeddingGemma.
        "use_bidirectional_attention": True,
        "head_dim": 20,
        "query_pre_attn_scalar": 30,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def save_with_dense_modules(folder, kind, **changes):
    """Saves a model with EmbeddingGemma's modules. Returns a function that embeds ids."""
    save_model(folder, kind, auto=AutoModel, **ENCODERS.get(kind, {}) | changes)
    model = AutoModel.from_pretrained(folder).eval()
    size = model.config.hidden_size
    layers = nn.Sequential(
        nn.Linear(size, 90, bias=False), nn.Identity(), nn.Linear(90, 20), nn.Tanh()
    )
    randomize(layers)
    configs = {"1_Pooling": {"word_embedding_dimension": size, "pooling_mode_mean_tokens": True}}
    for name in "1_Pooling", "2_Dense", "3_Dense":
        (folder / name).mkdir()
    for name, (linear, activation) in ("2_Dense", layers[:2]), ("3_Dense", layers[2:]):
        save_file(linear.state_dict(prefix="linear."), folder / name / "model.safetensors")
        configs[name] = {
            "in_features": linear.in_features,
            "out_features": linear.out_features,
            "bias": linear.bias is not None,
            "activation_function": f"{type(activation).__module__}.{type(activation).__name__}",
        }
    for name, config in configs.items():
        (folder / name / "config.json").write_text(json.dumps(config))
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": path,
            "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}",
        }
        for i, path in enumerate(["", *configs, "4_Normalize"])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))

    @torch.no_grad()
    def embed(prompt):
        return nn.functional.normalize(layers(model(torch.tensor([prompt]))[0].mean(1)))[0]

    return embed
