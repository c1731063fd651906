"""`--enable-deterministic-inference`: equal bits, and not only near ones."""

import pytest

from appliance.config.engine import AdapterConfig
from appliance.protocol.request import Identity
from tests.support.adapters import OPTIONS, save_adapter, store_adapter
from tests.support.engine import ask, generate, random_prompt, start_engine
from tests.support.gpu import SHAPE
from tests.support.models import save_model

KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 150},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}


@pytest.mark.parametrize("kind", KINDS)
def test_bits_depend_on_neither_batch_nor_chunks_nor_cache(kind, tmp_path):
    model = save_model(tmp_path / "model", kind, **SHAPE | {"num_hidden_layers": 3} | KINDS[kind])
    prefix = random_prompt(1500, 99)
    store = tmp_path / "store"
    digest = ""
    if kind == "llama":
        adapter = save_adapter(model, tmp_path / "a", **OPTIONS["all-linear"])
        digest = store_adapter(model, adapter, store)
    requests = [
        ask(prefix[: 19 * i] + random_prompt(1 + i, i), 24, temperature=1.0, seed=i)
        | {"identity": Identity(adapter=digest if i % 2 else "")}
        for i in range(77)
    ]

    def outputs(chosen=requests, steps_between=0, algorithm=None, is_deterministic=True, **options):
        """Returns a new engine's tokens and logprobs with a cold cache, and with a warm one."""
        config = {"device": "cuda", "slots": 80, "max_total_tokens": 65536} | options
        config |= {"is_deterministic": is_deterministic, "adapters": AdapterConfig(str(store))}
        engine = start_engine(model, algorithm, **config)
        cold, warm = (generate(engine, chosen, steps_between) for _ in range(2))
        return [[(reply.tokens, reply.logprobs) for reply in run] for run in (cold, warm)]

    alone, again = outputs(requests[::19], slots=1)
    batched, warm = outputs()
    assert alone == again == batched[::19]
    assert batched == warm
    assert outputs(steps_between=1, step_tokens=100, max_total_tokens=4096) == [batched] * 2
    assert outputs(requests[::19], algorithm="NGRAM") == [alone] * 2
    varying_alone, _ = outputs(requests[::19], slots=1, is_deterministic=False)
    varying_batched, _ = outputs(step_tokens=300, is_deterministic=False)
    assert varying_alone != varying_batched[::19]
