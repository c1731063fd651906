"""Each multimodal model against `transformers` and its processors."""

import pytest
import torch
import torch.nn.functional as F

from admin.adapters.peft_config import AdapterError
from appliance.config.engine import AdapterConfig
from appliance.config.layout import num_dense_weights
from appliance.protocol.request import Identity, Request
from appliance.runner import sliced_call
from tests.support.adapters import adapted, edit, save_adapter, store_adapter
from tests.support.engine import (
    ask,
    assert_equal_to_reference,
    generate,
    random_prompt,
    start_engine,
)
from tests.support.families import edit_tensors
from tests.support.media import (
    KINDS,
    MediaModel,
    media_requests,
    prompts,
    random_image,
)
from tests.support.models import Reference
from tests.support.vision import VISION_MODELS, media_model


def assert_equal_to_model(model, cases, requests, replies):
    for (text, items), fields, reply in zip(cases, requests, replies, strict=False):
        inputs = model.inputs(text, items)
        assert fields["prompt"] == inputs["input_ids"][0].tolist()
        logits = model.logits(inputs, reply.tokens)
        logits[:, [*fields["sampling"].logit_bias]] -= 1e4
        best = logits.log_softmax(1)[:, : model.sampled].topk(3)  # The first alone can be certain.
        assert reply.tokens == best.indices[:, 0].tolist()
        ours = torch.tensor([token.top_logprobs for token in reply.output_logprobs])
        torch.testing.assert_close(ours, best.values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", [*KINDS, *VISION_MODELS])
def test_each_kind_in_chunks_and_with_a_warm_cache(kind, tmp_path):
    model = media_model(tmp_path, kind)
    engine = start_engine(tmp_path, step_tokens=7, depth=2)
    engine.runner.encoder_cache.warm_up()
    requests = list(media_requests(tmp_path, model))
    replies = (
        generate(engine, requests[:1]) + generate(engine, [*requests[1:], ask([5, 6], 30)])[:-1]
    )
    assert_equal_to_model(model, prompts(model), requests, replies)
    second_begins = requests[0]["media"][1].spans[0][0]
    length = len(requests[0]["prompt"])
    cached = [reply.last.cached_tokens for reply in replies[:3]]
    if engine.info.state_bytes:  # Only from a snapshot of its recurrent state.
        assert cached[0] == 0 and cached[1] <= second_begins and cached[2] > length - 64
    else:
        assert cached == [0, second_begins, length - 1]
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


def test_streams_go_on_while_a_large_image_is_encoded(tmp_path, monkeypatch):
    model = media_model(tmp_path, "qwen3 vl")
    model.processor.size = {"shortest_edge": 256, "longest_edge": 160 * 160}
    model.processor.save_pretrained(tmp_path)
    cases = [("See <|image_pad|>", [random_image(160, 160)])]  # 1,600 patches.
    (fields,) = media_requests(tmp_path, model, cases)
    engine = start_engine(tmp_path, pace=64)
    spec = engine.runner._model.spec
    step_flops = 2 * 64 * num_dense_weights(spec)
    work = []  # Of the tower's attention, in each of the engine's steps.
    attend = F.scaled_dot_product_attention

    def counted(query, key, *args, **options):
        # The tower's own call is passed on whole, and comes back here in pieces.
        if key.shape[-2] == 1600 and not torch.overrides.has_torch_function([query]):
            work[-1] += 4 * query.numel() * 1600
        return attend(query, key, *args, **options)

    monkeypatch.setattr(sliced_call, "_QUERY_MULTIPLE", 16)
    monkeypatch.setattr(F, "scaled_dot_product_attention", counted)
    step = engine.loop.step

    def recorded_step():
        work.append(0)
        step()

    monkeypatch.setattr(engine.loop, "step", recorded_step)
    stream, reply = generate(engine, [ask([5, 6], 300), fields], steps_between=1)
    assert len(stream.tokens) == len(work) == 300  # It had a token in every step.
    assert sum(work) == 3 * 4 * 1600 * 32 * 1600 > 50 * step_flops
    assert max(work) < 1.5 * step_flops
    assert_equal_to_model(model, cases, [fields], [reply])


def test_the_tower_drops_an_image_whose_request_has_gone(tmp_path):
    model = media_model(tmp_path, "mistral3")
    first, second, _ = media_requests(tmp_path, model)
    engine = start_engine(tmp_path, step_tokens=1)
    runs = []
    engine.registry.weights.tower._module.register_forward_hook(lambda *_: runs.append(1))
    engine.scheduler.add(Request(9, **first | {"identity": Identity("leaves")}))
    engine.loop.step()
    engine.scheduler.abort([9])
    generate(engine, [second])
    assert len(runs) == 2


def test_a_flush_while_an_image_is_encoded_starts_it_again(tmp_path):
    model = media_model(tmp_path, "mistral3")
    fields = next(media_requests(tmp_path, model))
    engine = start_engine(tmp_path, step_tokens=1)
    engine.scheduler.add(Request(1, **fields))
    engine.loop.step()
    name = "vision_tower.patch_conv.weight"  # It has been used by now.
    model.model.get_parameter(f"model.{name}").data.neg_()
    engine.registry.weights.tensors[name].neg_()
    engine.scheduler.flush()
    assert_equal_to_model(model, prompts(model), [fields], generate(engine, [fields]))


@pytest.mark.parametrize("kind", ["gemma3", "gemma4 moe"])
def test_an_image_that_sees_ahead_is_never_split_even_if_pages_run_out(kind, tmp_path):
    model = media_model(tmp_path, kind)
    cases = list(prompts(model)) * 2
    requests = [
        fields | {"identity": Identity(str(index))}
        for index, fields in enumerate(media_requests(tmp_path, model, cases))
    ]
    pool_tokens = len(requests[0]["prompt"]) * 5 // 2
    engine = start_engine(
        tmp_path, step_tokens=12, depth=2, max_total_tokens=pool_tokens, swa_full_tokens_ratio=0.01
    )
    replies = generate(engine, [ask([5], 70), ask([6], 70), *requests], steps_between=3)[2:]
    assert_equal_to_model(model, cases, requests, replies)


def test_newlines_beside_gemma3s_image_are_tokenized_as_one_run(tmp_path):
    model = media_model(tmp_path, "gemma3")
    model.tokenizer.add_tokens(["\n" * count for count in range(2, 6)])
    model.tokenizer.save_pretrained(tmp_path)
    case = "user\n<start_of_image><start_of_image>\nWho?", [random_image(9, 9)] * 2
    (fields,) = media_requests(tmp_path, model, [case])
    assert fields["prompt"] == model.inputs(*case)["input_ids"][0].tolist()


@pytest.mark.parametrize("kind", ["qwen3 vl", "gemma4 small", "gemma3", "llava"])
def test_language_model_only_loads_no_tower(kind, tmp_path):
    model = media_model(tmp_path, kind)
    engine = start_engine(tmp_path, flags={"language_model_only": True})
    language_model = model.model.model.language_model
    num_weights = sum(tensor.numel() for tensor in language_model.state_dict().values())
    tensors = engine.registry.weights.tensors
    assert sum(t.numel() for name, t in tensors.items() if name != "lm_head.weight") == num_weights
    requests = [ask(random_prompt(50, 0), 5, prompt_from=0)]
    assert_equal_to_reference(Reference(tmp_path), requests, generate(engine, requests))


def test_an_adapter_of_a_multimodal_model_loads_unless_it_changes_the_tower(tmp_path):
    base, store = tmp_path / "base", tmp_path / "store"
    model = media_model(base, "gemma3")
    folder = save_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    with pytest.raises(AdapterError, match=r"vision_tower.*changes the model's tower"):
        store_adapter(base, folder, store)

    def as_trained_on_text(tensors):
        assert (
            "base_model.model.model.language_model.layers.0.mlp.down_proj.lora_A.weight" in tensors
        )
        for name, tensor in tensors.items():
            if "vision_tower" in name and "lora_B" in name:
                tensor.zero_()

    digest = store_adapter(base, edit(folder, as_trained_on_text), store)
    model.model = adapted(base, folder).model
    requests = [next(media_requests(base, model)) | {"identity": Identity(adapter=digest)}]
    replies = generate(start_engine(base, adapters=AdapterConfig(str(store), slots=1)), requests)
    assert_equal_to_model(model, prompts(model), requests, replies)


@pytest.mark.parametrize("kind", ["gemma4 small", "gemma4 unified", "mistral3"])
def test_the_processors_settings_may_lie_in_processor_config(kind, tmp_path):
    model = media_model(tmp_path, kind)
    expected = next(media_requests(tmp_path, model))
    old = tmp_path / "preprocessor_config.json"
    (tmp_path / "processor_config.json").write_text(f'{{"image_processor": {old.read_text()}}}')
    old.unlink()
    assert next(media_requests(tmp_path, model)) == expected


def test_an_online_image_displaces_offline_rows_that_hold_all_slots(tmp_path):
    fields = next(media_requests(tmp_path, media_model(tmp_path, "mistral3")))
    offline = ask([5], 60) | {"is_offline": True}
    replies = generate(start_engine(tmp_path, slots=2), [offline, offline, fields], steps_between=2)
    assert any(reply.last.preemptions for reply in replies[:2])


def test_an_offline_image_gets_the_share_of_offline_work(tmp_path):
    fields = next(media_requests(tmp_path, media_model(tmp_path, "mistral3")))
    scheduler = start_engine(tmp_path, step_tokens=1024).scheduler
    scheduler.add(Request(0, **ask([5], 9)))
    scheduler.plan()
    scheduler.add(Request(1, **fields, is_offline=True))
    assert scheduler.plan().encoder_budget == 32
    scheduler.add(Request(2, **fields))
    assert scheduler.plan().encoder_budget == 1023


def test_a_checkpoint_that_was_stripped_of_its_tower_is_served_as_text(tmp_path, caplog):
    media_model(tmp_path, "gemma3")
    reference = Reference(tmp_path)

    def strip(tensors):
        for name in [name for name in tensors if "language_model" not in name]:
            del tensors[name]

    edit_tensors(tmp_path, strip)
    requests = [ask(random_prompt(30, 0), 5)]
    assert_equal_to_reference(reference, requests, generate(start_engine(tmp_path), requests))
    assert "the checkpoint has no tower" in caplog.text


def test_an_mtp_head_drafts_after_images(tmp_path):
    model = media_model(tmp_path, "qwen3.5")
    hidden_size = model.text["hidden_size"]

    def add_head(tensors):
        layer = "model.language_model.layers.1."
        tensors |= {
            k.replace(layer, "mtp.layers.0."): v.clone() for k, v in tensors.items() if layer in k
        }
        for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            tensors[f"mtp.{name}.weight"] = torch.zeros(hidden_size)
        tensors["mtp.fc.weight"] = torch.randn(hidden_size, 2 * hidden_size) / 10

    edit_tensors(tmp_path, add_head)
    requests = list(media_requests(tmp_path, model))
    replies = generate(start_engine(tmp_path, "NEXTN", step_tokens=16), requests)
    assert any(reply.drafts for reply in replies)
    assert_equal_to_model(model, prompts(model), requests, replies)
