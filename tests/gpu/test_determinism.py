"""`--enable-deterministic-inference`: equal bits, and not only near ones."""

import pytest
import torch

from appliance.config.engine import AdapterConfig
from appliance.protocol.request import Identity
from tests.support.adapters import OPTIONS, save_adapter, store_adapter
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.models import save_model

SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3, "head_dim": 128}
SHAPE |= {"max_position_embeddings": 4096, "dtype": torch.bfloat16}
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 150},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}


@pytest.mark.parametrize("kind", KINDS)
def test_bits_depend_on_neither_batch_nor_chunks_nor_cache(kind, tmp_path):
    model = save_model(tmp_path / "model", kind, **SHAPE | KINDS[kind])
    stem, shelf, digest = random_prompt(1500, 99), tmp_path / "shelf", ""
    if kind == "llama":
        digest = store_adapter(
            model, save_adapter(model, tmp_path / "a", **OPTIONS["all-linear"]), shelf
        )
    asks = [
        ask(stem[: 19 * i] + random_prompt(1 + i, i), 24, temperature=1.0, seed=i)
        | {"identity": Identity(adapter=digest * (i % 2))}
        for i in range(77)
    ]

    def outputs(chosen=asks, steps_between=0, algorithm=None, is_deterministic=True, **options):
        fast = {"device": "cuda", "slots": 80, "max_total_tokens": 65536} | options
        fast |= {"is_deterministic": is_deterministic, "adapters": AdapterConfig(str(shelf))}
        engine = start_engine(model, algorithm, **fast)
        cold, warm = (generate(engine, chosen, steps_between) for _ in range(2))
        return [[(reply.tokens, reply.logprobs) for reply in run] for run in (cold, warm)]

    alone, again = outputs(asks[::19], slots=1)
    crowd, warm = outputs()
    assert alone == again == crowd[::19]
    assert crowd == warm
    assert outputs(steps_between=1, step_tokens=100, max_total_tokens=4096) == [crowd] * 2
    assert outputs(asks[::19], algorithm="NGRAM") == [alone] * 2
    varying_alone, _ = outputs(asks[::19], slots=1, is_deterministic=False)
    varying_crowd, _ = outputs(step_tokens=300, is_deterministic=False)
    assert varying_alone != varying_crowd[::19]
