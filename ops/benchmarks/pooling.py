"""Compares embedding and reranking with sentence-transformers.

python ops/benchmarks/pooling.py                    # Both, on the CPU.
python ops/benchmarks/pooling.py SHAPE TOKENIZER    # Embedding on a GPU, with random weights.
"""

import random
import sys
import time
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory

import httpx
import openai
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

import appliance

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "time year people way day man thing woman life child world school state family student"
QUERY = "What does the student do after school?"
REPETITIONS = 5
LENGTHS = [min(int(random.Random(seed).lognormvariate(3.5, 0.9)) + 1, 240) for seed in range(512)]
TEXTS = [" ".join(random.choices(WORDS.split(), k=length)) for length in LENGTHS]


def compare(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    rates: dict[str, list[float]] = {"Appliance": [], "sentence-transformers": []}
    for _ in range(REPETITIONS + 1):  # The first warms up.
        for runs, work in zip(rates.values(), (ours, theirs), strict=True):
            started = time.perf_counter()
            work()
            runs.append(len(TEXTS) / (time.perf_counter() - started))
    for who, (_, *runs) in rates.items():
        print(f"{name}, {who}: {median(runs):.1f} texts/s ({min(runs):.1f} to {max(runs):.1f})")


def compare_embedding(model: str, device: str) -> None:
    with appliance.Runtime(model, device=device) as runtime:
        client = openai.OpenAI(base_url=f"{runtime.url}/v1", api_key=runtime.api_key)
        embedder = SentenceTransformer(model, device=device)
        embedder.to(torch.float32 if device == "cpu" else torch.bfloat16)
        compare(
            "Embedding",
            lambda: client.embeddings.create(model="default", input=TEXTS),
            lambda: embedder.encode(TEXTS),
        )


def compare_reranking() -> None:
    with appliance.Runtime(RERANKER, device="cpu") as runtime:
        headers = {"X-API-Key": runtime.api_key}
        http = httpx.Client(base_url=runtime.url, headers=headers, timeout=600)
        reranker = CrossEncoder(RERANKER, device="cpu")
        body = {"query": QUERY, "documents": TEXTS}
        compare(
            "Reranking",
            lambda: http.post("/v1/rerank", json=body).raise_for_status().json(),
            lambda: reranker.predict([(QUERY, text) for text in TEXTS]),
        )


def compare_on_gpu(shape: str, tokenizer: str) -> None:
    with TemporaryDirectory() as folder:
        AutoModel.from_config(AutoConfig.from_pretrained(shape)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        compare_embedding(folder, "cuda")


if __name__ == "__main__":
    if sys.argv[1:]:
        compare_on_gpu(*sys.argv[1:])
    else:
        compare_embedding(EMBEDDER, "cpu")
        compare_reranking()
