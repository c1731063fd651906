"""Real encoders against sentence-transformers, through the `openai` client."""

import json
import random

import numpy as np
import openai
import pytest

from tests.support.server import Server, wait_for

pytestmark = pytest.mark.stack
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "the river bank opens at nine and Größe 東京 costs $4.50 in Berlin, but why? unbelievable"
TEXTS = [
    " ".join(random.Random(n).choices(WORDS.split(), k=n)) for n in (1, 3, 140, 20, 900, 55, 8)
]


def test_embeddings(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(EMBEDDER, device="cpu")
    theirs = model.encode(TEXTS)
    with Server(EMBEDDER, tmp_path) as server:

        def embed(given, **more):
            reply = server.openai.embeddings.create(model="default", input=given, **more)
            return np.array([item.embedding for item in reply.data])

        cut = {"extra_body": {"truncate": True}}
        np.testing.assert_allclose(embed(TEXTS, **cut), theirs, atol=1e-4)
        np.testing.assert_allclose(embed(TEXTS[1], encoding_format="float"), theirs[1:2], atol=1e-4)
        ids = model.tokenizer(TEXTS[:2])["input_ids"]
        np.testing.assert_allclose(embed(ids), theirs[:2], atol=1e-4)
        short = theirs[:1, :64] / np.linalg.norm(theirs[0, :64])
        np.testing.assert_allclose(embed(TEXTS[0], dimensions=64), short, atol=1e-4)
        (native,) = server.post("/encode", text=TEXTS[3:4])
        np.testing.assert_allclose(native["embedding"], theirs[3], atol=1e-4)
        with pytest.raises(openai.BadRequestError, match=r"input 4 has .* 256: shorten it"):
            embed(TEXTS)
        for path, body in [
            ("/v1/chat/completions", {"messages": "hi"}),
            ("/generate", {"text": "hi"}),
            ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ]:
            assert "It can embed (/v1/embeddings)" in server.http.post(path, json=body).text
        for bad in "", [], [""], [[30522]], ["a", [1]], 5:
            assert server.http.post("/v1/embeddings", json={"input": bad}).status_code == 400
        rows = json.dumps({"custom_id": "a", "body": {"input": TEXTS[1]}}).encode()
        file = server.openai.files.create(file=("rows", rows), purpose="batch")
        name = server.post("/v1/batches", input_file_id=file.id, endpoint="/v1/embeddings")["id"]
        output = wait_for(lambda: server.openai.batches.retrieve(name).output_file_id)
        (item,) = server.openai.files.content(output).json()["response"]["body"]["data"]
        np.testing.assert_allclose(item["embedding"], theirs[1], atol=1e-4)
        assert "Traceback" not in server.log


@pytest.mark.long
def test_reranking(tmp_path):
    from sentence_transformers import CrossEncoder

    query = "When does the bank open?"
    theirs = CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in TEXTS])
    with Server(RERANKER, tmp_path) as server:
        ranked = server.post("/v1/rerank", query=query, documents=TEXTS, truncate=True)
        assert [item["index"] for item in ranked] == np.argsort(-theirs).tolist()
        np.testing.assert_allclose([r["score"] for r in ranked], np.sort(theirs)[::-1], atol=1e-4)
        assert all(item["document"] == TEXTS[item["index"]] for item in ranked)
        documents = [{"text": text} for text in TEXTS[:3]]
        (best,) = server.post(
            "/v1/rerank", query=query, documents=documents, top_n=1, return_documents=False
        )
        assert (best["index"], "document" in best) == (theirs[:3].argmax(), False)
        (logit,) = server.post("/classify", text=query)["embedding"]
        (entry,) = server.post("/v1/classify", input=query)["data"]
        assert (entry["label"], entry["probs"]) == (
            "LABEL_0",
            [pytest.approx(1 / (1 + np.exp(-logit)))],
        )
        assert server.post("/invocations", input=query)["data"] == [entry]
        assert "It can rerank" in server.http.post("/v1/embeddings", json={"input": "a"}).text
