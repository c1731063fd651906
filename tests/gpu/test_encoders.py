"""Encoders on the CUDA kernels, with graphs and without."""

import pytest
import torch

from appliance.protocol.request import Sampling
from tests.support.encoders import save_with_dense_modules
from tests.support.engine import generate, random_prompt, start_engine

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
PROMPTS = [random_prompt(length, length) for length in (1, 2, 40, 7, 90, 33, 300, 17)]


@pytest.mark.parametrize("has_graphs", [True, False])
@pytest.mark.parametrize("kind", ["bert", "modernbert", "gemma3_text"])
def test_embeddings(kind, has_graphs, tmp_path):
    embed = save_with_dense_modules(tmp_path, kind, **SHAPE)
    engine = start_engine(tmp_path, device="cuda", step_tokens=128, prompt_graphs=has_graphs)
    assert bool(engine.runner._graphs) == has_graphs
    fields = {"sampling": Sampling(0), "n": 1, "hidden_from": 0}
    replies = generate(engine, [fields | {"prompt": prompt} for prompt in PROMPTS])
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        vector = torch.frombuffer(bytearray(reply.hidden), dtype=torch.float32)
        assert torch.cosine_similarity(vector, embed(prompt), dim=0) > 0.998
