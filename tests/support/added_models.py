"""Small models to add beside a server's own, and calls that show which of them answered."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from transformers import AutoModel

from tests.support.models import SHAPE, Reference, save_model

PROMPT = list(range(5, 45))
BODY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
BODY["ignore_eos"] = True


def save_models(root):
    """Saves `qwen`, `llama` and `bert` under `root`. Returns what the first two write.

    Those need about as much memory as the usual small model.
    """
    save_model(
        root / "qwen", "qwen3", head_dim=SHAPE["hidden_size"] // SHAPE["num_attention_heads"]
    )
    save_model(root / "llama", adjust=lambda model: model.lm_head.weight.data.neg_())
    save_model(root / "bert", "bert", auto=AutoModel)
    return {name: Reference(root / name).greedy(PROMPT, 8) for name in ("qwen", "llama")}


def complete(server, model, **options):
    """The tokens that a model writes after `PROMPT`."""
    response = server.http.post("/v1/completions", json=BODY | {"model": model}, **options)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["token_ids"]


def statuses(server):
    return {model["name"]: model["status"] for model in server.get("/models")["data"]}


def engine_of(server, model):
    """The name of a model's engine process."""
    processes = server.get("/status")["processes"]
    (name,) = [
        each["name"] for each in processes if (each["model"], each["role"]) == (model, "engine")
    ]
    return name


@contextmanager
def under_load(server, *models):
    """Calls each model without a pause. Yields their replies so far, by model. None may fail."""
    replies = {model: [] for model in models}
    stop = threading.Event()

    def call(model):
        while not stop.is_set():
            replies[model].append(complete(server, model))

    with ThreadPoolExecutor(len(models)) as pool:
        callers = [pool.submit(call, model) for model in models]
        try:
            yield replies
        finally:
            stop.set()
            for caller in callers:
                caller.result()
