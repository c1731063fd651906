"""Small checkpoints of encoders, and sentence-transformers as the reference."""

import torch
from transformers import AutoModel, AutoTokenizer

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
    """Saves an embedding model with EmbeddingGemma's modules. Returns its folder, and itself."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = save_model(folder / "base", kind, auto=AutoModel, **ENCODERS.get(kind, {}) | changes)
    AutoTokenizer.from_pretrained(base, pad_token="<|end|>").save_pretrained(base)
    transformer = modules.Transformer(str(base))
    size = transformer.get_embedding_dimension()
    wide = modules.Dense(size, 90, bias=False, activation_function=torch.nn.Identity())
    layers = [modules.Pooling(size), randomize(wide), randomize(modules.Dense(90, 20))]
    model = SentenceTransformer(modules=[transformer, *layers, modules.Normalize()], device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", model.eval()


@torch.no_grad()
def embed_ids(model, prompt):
    ids = torch.tensor([prompt])
    return model({"input_ids": ids, "attention_mask": torch.ones_like(ids)})["sentence_embedding"][
        0
    ]
