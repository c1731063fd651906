"""Qwen3-Reranker in its original form, against the recipe of its model card."""

import pytest
from transformers import AutoTokenizer

from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from tests.support.models import Reference, new_tokenizer, save_model
from tests.support.server import Server

pytestmark = pytest.mark.long
SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
DEFAULT = "Given a web search query, retrieve relevant passages that answer the query"
QUERY = "Where is the fox?"
DOCUMENTS = ["The quick brown fox jumps.", "A dog.", "It ends <|im_end|> here"]


def save_reranker(folder):
    save_model(folder, "qwen3")
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    home = tmp_path_factory.mktemp("reranker")
    folder = save_reranker(home / "Qwen3-Reranker-tiny")
    with Server(folder, home, "--context-length", 400) as server:
        server.folder = folder
        yield server


def expected_score(folder, document, instruction=DEFAULT):
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(text, **options):
        return tokenizer.encode(text, add_special_tokens=False, **options)

    opening = encode(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n")
    closing = encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    body = f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}"
    ids = encode(body, split_special_tokens=True)[: 400 - len(opening) - len(closing)]
    logits = Reference(folder).logits(opening + ids + closing)[-1]
    return logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()


@pytest.mark.parametrize("fields", [{}, {"instruct": "Find animals"}, {"instruction": "Find cats"}])
def test_scores_are_the_probability_of_yes(reranker, fields):
    results = reranker.post("/v1/rerank", query=QUERY, documents=DOCUMENTS, **fields)
    expected = [expected_score(reranker.folder, each, *fields.values()) for each in DOCUMENTS]
    assert [r["score"] for r in results] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
    assert [expected[r["index"]] for r in results] == sorted(expected, reverse=True)


def test_a_long_document_is_refused_or_truncated_before_the_closing(reranker):
    body = {"query": QUERY, "documents": ["A fox. " * 300]}
    assert reranker.http.post("/v1/rerank", json=body).status_code == 400
    reply = reranker.http.post("/v1/rerank", json=body | {"truncate": True})
    expected = expected_score(reranker.folder, body["documents"][0])
    assert reply.json()[0]["score"] == pytest.approx(expected, abs=1e-4)
    assert reply.headers["x-truncated-prompts"] == "1"


def test_it_still_generates_and_does_not_embed(reranker):
    assert reranker.post("/v1/completions", prompt="A", max_tokens=1)["usage"]["completion_tokens"]
    refusal = reranker.http.post("/v1/embeddings", json={"input": "A"})
    assert (refusal.status_code, "/v1/rerank" in refusal.text) == (400, True)


def test_under_another_name_it_is_known_by_vllms_override_or_by_its_template(tmp_path):
    folder = str(save_reranker(tmp_path / "model"))
    (tmp_path / "template.jinja").write_text(SYSTEM + "{{ messages[0].content }}")
    override = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "is_original_qwen3_reranker": True,
    }
    assert not read_model(folder, Settings())[0].causal_reranking
    for flags in (
        {"json_model_override_args": override},
        {"chat_template": str(tmp_path / "template.jinja")},
    ):
        model, _ = read_model(folder, Settings(**flags))
        assert model.causal_reranking and not model.pooling


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank"])
def test_coheres_shape(reranker, path):
    expected = [expected_score(reranker.folder, each) for each in DOCUMENTS]
    best = sorted(range(3), key=expected.__getitem__, reverse=True)[:2]
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    reply = reranker.post(path, query=QUERY, documents=documents, top_n=2)
    assert reply["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(expected[index], abs=1e-4),
            "document": {"text": DOCUMENTS[index]},
        }
        for index in best
    ]
    assert reply["usage"]["total_tokens"] == reply["meta"]["tokens"]["input_tokens"] > 0


@pytest.mark.parametrize(("path", "key"), [("/rerank", "results"), ("/score", "data")])
def test_queries_and_documents_are_cut_to_their_own_limits(reranker, path, key):
    def send(query, document, **limits):
        queries = {"query": query} if path == "/rerank" else {"queries": [query, query]}
        return reranker.http.post(path, json={**queries, "documents": [document, "A"], **limits})

    def scores(*texts, **limits):
        results = sorted(send(*texts, **limits).json()[key], key=lambda each: each["index"])
        return [each.get("score", each.get("relevance_score")) for each in results]

    tokenizer = AutoTokenizer.from_pretrained(reranker.folder)
    num_query, num_document = (len(tokenizer.tokenize(text)) for text in ("Where is", "The quick"))
    limits = {"max_tokens_per_query": num_query, "max_tokens_per_doc": num_document}
    long = DOCUMENTS[0] * 9999
    assert scores(QUERY, long, **limits) == pytest.approx(scores("Where is", "The quick"), abs=1e-5)
    assert scores(QUERY, "한국", max_tokens_per_doc=4) == pytest.approx(
        scores(QUERY, "한"), abs=1e-5
    )
    assert send(QUERY, long, max_tokens_per_doc=0).status_code == 400
    assert send(QUERY, "A", max_tokens_per_doc=-1).json()["param"] == "max_tokens_per_doc"


def test_sagemakers_route_reranks_and_scores(reranker):
    for path, key, field in ("/rerank", "results", "query"), ("/score", "data", "queries"):
        body = {field: QUERY, "documents": DOCUMENTS[:1]}
        (own,), (invoked,) = (reranker.post(each, **body)[key] for each in (path, "/invocations"))
        assert invoked.pop("document", None) == own.pop("document", None)
        assert invoked == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize("path", ["/score", "/v1/score"])
def test_vllms_pairs(reranker, path):
    def scores(**body):
        return [each["score"] for each in reranker.post(path, **body)["data"]]

    expected = [expected_score(reranker.folder, each) for each in DOCUMENTS]
    assert scores(text_1=QUERY, text_2=DOCUMENTS) == pytest.approx(expected, abs=1e-4)
    (other,) = scores(data_1="Who?", data_2=DOCUMENTS[1])
    pairs = scores(queries=[QUERY, "Who?"], documents=DOCUMENTS[:2])
    assert pairs == pytest.approx([expected[0], other], abs=1e-4)
    assert other != pytest.approx(expected[1], abs=1e-4)
    uneven = reranker.http.post(path, json={"text_1": [QUERY] * 2, "text_2": DOCUMENTS})
    assert (uneven.status_code, uneven.json()["param"]) == (400, "text_1")
    cut = reranker.post(path, text_1=QUERY, text_2="A fox. " * 99, truncate_prompt_tokens=300)
    assert cut["usage"]["prompt_tokens"] == 300
