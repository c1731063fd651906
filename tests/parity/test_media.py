"""Each multimodal model against `transformers` and its processors."""

import pytest
import torch

from appliance.protocol.request import Identity
from tests.support.engine import ask, generate, start_engine
from tests.support.media import (
    KINDS,
    MediaModel,
    media_requests,
    prompts,
)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_in_chunks_and_with_a_warm_cache(kind, tmp_path):
    model = MediaModel(tmp_path, kind)
    engine = start_engine(tmp_path, step_tokens=7, depth=2)
    requests = list(media_requests(tmp_path, model))
    replies = (
        generate(engine, requests[:1]) + generate(engine, [*requests[1:], ask([5, 6], 30)])[:-1]
    )
    for (text, items), fields, reply in zip(prompts(model), requests, replies, strict=True):
        inputs = model.inputs(text, items)
        assert fields["prompt"] == inputs["input_ids"][0].tolist()
        logits = model.logits(inputs, reply.tokens)
        logits[:, [*fields["sampling"].logit_bias]] -= 1e4
        best = logits.log_softmax(1)[:, : model.sampled].max(1)
        assert reply.tokens == best.indices.tolist()
        assert reply.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    second_begins = requests[0]["media"][1].spans[0][0]
    length = len(requests[0]["prompt"])
    assert [reply.last.cached_tokens for reply in replies[:3]] == [0, second_begins, length - 1]
    assert replies[0].logprobs != pytest.approx(replies[1].logprobs, abs=1e-3)


def test_a_tenants_images_are_encoded_once_until_the_weights_change(tmp_path):
    model = MediaModel(tmp_path, "qwen vl")
    engine = start_engine(tmp_path, "NGRAM", share_prefixes=False, step_tokens=7)
    fields = next(media_requests(tmp_path, model))
    runs = []
    engine.registry.weights.tower._module.register_forward_hook(lambda *_: runs.append(1))
    replies = generate(engine, [fields, fields])
    assert len(runs) == 2
    replies += generate(engine, [fields | {"identity": Identity("other")}])
    assert len(runs) == 4
    assert {tuple(r.tokens) for r in replies} == {
        tuple(generate(start_engine(tmp_path), [fields])[0].tokens)
    }
    torch.nn.init.zeros_(engine.registry.weights.tensors["visual.merger.mlp.2.weight"])
    engine.scheduler.gate.change_weights("wait", is_same=False)
    assert generate(engine, [fields])[0].logprobs != pytest.approx(replies[0].logprobs, abs=1e-3)
