"""Embeddings and scores against `transformers`, through the engine and the frontend's pooling."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zmq
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from appliance.config.engine import AdapterConfig
from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.frontend.api.pooling.jobs import vectors
from appliance.frontend.generation.choice import Choice
from appliance.frontend.inputs.job import Job
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.startup.model import read_model
from appliance.protocol.commands import RefusedError
from appliance.protocol.request import Request, Sampling
from appliance.weight_sync.staging import Staging
from tests.support.encoders import ENCODERS, save_with_dense_modules
from tests.support.engine import generate, random_prompt, start_engine
from tests.support.models import save_model
from tests.support.server import Server

PROMPTS = [random_prompt(length, length) for length in (1, 2, 40, 7, 90, 33)]
POOLS = {
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.amax(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "lasttoken": lambda states: states[-1],
}


def name_modules(folder, pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling").mkdir(exist_ok=True)
    (folder / "Pooling/config.json").write_text(json.dumps(pooling))


def ours(folder, prompts=PROMPTS, **fields):
    """Returns our vectors for all prompts, with a cold cache and then with a warm one."""
    model, _ = read_model(str(folder), Settings())
    engine = start_engine(
        folder, step_tokens=32, depth=2, warm_up=True, adapters=AdapterConfig(slots=0)
    )
    requests = [
        {"prompt": p, "sampling": Sampling(0), "n": 1, "hidden_from": 0} | fields for p in prompts
    ]
    choices = []
    for request, reply in zip(
        requests * 2, generate(engine, requests) + generate(engine, requests), strict=True
    ):
        job = Job(Request(0, **request), TextOptions(), "", hidden_size=model.vector_size)
        choice = Choice(0, job, None, None)
        choice.hidden += reply.hidden
        choices.append(choice)
    return vectors(SimpleNamespace(choices=choices), model.pooling)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("bert", "mean"), ("bert", "cls"), ("xlm-roberta", "max"), ("xlm-roberta", "lasttoken")]
    + [(kind, mode) for kind in ("qwen3", "modernbert") for mode in POOLS],
)
@torch.no_grad()
def test_embeddings(tmp_path, kind, mode):
    folder = save_model(tmp_path, kind, auto=AutoModel, **ENCODERS.get(kind, {}))
    normalizes = mode != "mean_sqrt_len_tokens"
    more_modules = ["Normalize"] if normalizes else []
    name_modules(folder, {"pooling_mode": mode}, *more_modules)
    model = AutoModel.from_pretrained(folder).eval()
    theirs = torch.stack([POOLS[mode](model(torch.tensor([p]))[0][0]) for p in PROMPTS * 2])
    theirs = torch.nn.functional.normalize(theirs) if normalizes else theirs
    np.testing.assert_allclose(ours(folder), theirs, atol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "llama", "qwen2"])
@torch.no_grad()
def test_scores(tmp_path, kind):
    auto = AutoModelForSequenceClassification
    folder = save_model(tmp_path, kind, auto=auto, num_labels=3, pad_token_id=1)
    model = auto.from_pretrained(folder).eval()
    theirs = []
    for prompt in PROMPTS * 2:
        ids = torch.tensor([prompt])
        segments = {"token_type_ids": (torch.arange(len(prompt)) >= 5).long()[None]}
        theirs.append(model(ids, **segments if "bert" in kind else {}).logits[0])
    np.testing.assert_allclose(ours(folder, second_segment=5), torch.stack(theirs), atol=1e-4)


@pytest.mark.parametrize(("pooling", "has_biases"), [("cls", False), ("mean", True)])
@torch.no_grad()
def test_modernberts_scores(tmp_path, pooling, has_biases):
    auto = AutoModelForSequenceClassification
    options = {f"{part}_bias": has_biases for part in ("norm", "mlp", "attention", "classifier")}
    options |= ENCODERS["modernbert"] | {"classifier_pooling": pooling}
    model = auto.from_pretrained(save_model(tmp_path, "modernbert", auto=auto, **options)).eval()
    theirs = [model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS * 2]
    np.testing.assert_allclose(ours(tmp_path), torch.stack(theirs), atol=1e-4)


@pytest.mark.parametrize("kind", ["gemma3_text", "bert"])
@torch.no_grad()
def test_dense_modules(tmp_path, kind):
    embed = save_with_dense_modules(tmp_path, kind)
    np.testing.assert_allclose(ours(tmp_path), torch.stack([*map(embed, PROMPTS * 2)]), atol=1e-4)
    engine = start_engine(tmp_path)
    with pytest.raises(RefusedError, match="Dense modules"):
        Staging(engine.registry.weights, engine.runner.kv_pool).put_all([])


@pytest.mark.long
@torch.no_grad()
def test_embeddinggemma_equals_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    save_with_dense_modules(tmp_path, "gemma3_text")
    model = SentenceTransformer(str(tmp_path), device="cpu").eval()
    batches = [torch.tensor([prompt]) for prompt in PROMPTS * 2]
    outputs = [model({"input_ids": ids, "attention_mask": torch.ones_like(ids)}) for ids in batches]
    theirs = torch.cat([output["sentence_embedding"] for output in outputs])
    np.testing.assert_allclose(ours(tmp_path), theirs, atol=1e-4)


@pytest.mark.long
@torch.no_grad()
def test_modernberts_published_weights():
    name = "answerdotai/ModernBERT-base"
    texts = ["The capital of France is [MASK].", "A window of 128 tokens slides along. " * 60]
    prompts = AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    theirs = torch.stack([model(torch.tensor([prompt]))[0][0].mean(0) for prompt in prompts * 2])
    np.testing.assert_allclose(ours(name, prompts), theirs, atol=1e-3)


@pytest.mark.parametrize(
    ("pooling", "more", "words"),
    [
        ({"pooling_mode_mean_tokens": True}, ["LayerNorm"], "LayerNorm module"),
        ({"pooling_mode": "mean"}, ["Normalize", "Dense"], "not in the order"),
        ({"pooling_mode_weightedmean_tokens": True}, [], "weightedmean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, [], "cls and max"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, pooling, more, words):
    AutoConfig.for_model("bert", architectures=["BertModel"]).save_pretrained(tmp_path)
    name_modules(tmp_path, pooling, *more)
    with pytest.raises(StartError, match=words):
        read_model(str(tmp_path), Settings(skip_tokenizer_init=True))


@pytest.mark.long
def test_an_encoder_has_no_kv_pool_and_answers_a_routers_replay_request(tmp_path, tmp_path_factory):
    folder = save_model(tmp_path / "model", "bert", auto=AutoModel)
    name_modules(folder, {"pooling_mode": "mean"})
    sockets = tmp_path_factory.mktemp("z")
    ends = {"endpoint": f"ipc://{sockets}/e", "replay_endpoint": f"ipc://{sockets}/r"}
    flags = "--kv-events-config", json.dumps(ends | {"publisher": "zmq", "topic": "kv"})
    with Server(folder, tmp_path, *flags) as server, zmq.Context() as context:
        assert len(server.post("/v1/embeddings", input=PROMPTS)["data"]) == len(PROMPTS)
        assert server.post("/invocations", input=PROMPTS)["data"][0]["object"] == "embedding"
        assert "KV pool" not in server.log
        context.linger = 0
        context.rcvtimeo = 30_000
        with context.socket(zmq.DEALER) as replay:
            replay.connect(ends["replay_endpoint"])
            replay.send_multipart([b"", bytes(8)])
            assert replay.recv_multipart() == [b"", b"kv", b"\xff" * 8, b""]
