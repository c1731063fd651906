"""SmolLM2 through the official client, against `transformers`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import SMOL, Reference
from tests.support.server import Server

QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about the sea.",
    "Explain gravity to a child.",
    "Translate 'good morning' into 日本語 🙂",
    "List three fruits.",
    "Write a Python function that adds two numbers.",
]
LENGTH = 24


@pytest.fixture(scope="module")
def expected():
    reference = Reference(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    answers = {}
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        tokens = reference.model.generate(
            torch.tensor([ids]), max_new_tokens=LENGTH, do_sample=False
        )[0].tolist()
        text = tokenizer.decode(tokens[len(ids) :], skip_special_tokens=True)
        answers[question] = text, reference.logprobs(tokens)[len(ids) - 1 :].tolist()
    return answers


def check(server, expected, question):
    reply = server.openai.chat.completions.create(
        model=SMOL,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=LENGTH,
        logprobs=True,
    )
    (choice,) = reply.choices
    text, logprobs = expected[question]
    assert choice.message.content == text
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-3)
    return reply.usage.prompt_tokens_details.cached_tokens


def check_concurrently(server, expected):
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        return list(pool.map(lambda question: check(server, expected, question), QUESTIONS))


def test_the_default_model_alone_in_a_batch_and_with_a_warm_cache(tmp_path, expected):
    with Server(None, tmp_path, key=None) as server:
        assert check(server, expected, QUESTIONS[0]) == 0
        assert "Paris" in expected[QUESTIONS[0]][0]
        check_concurrently(server, expected)
        assert min(check_concurrently(server, expected)) > 30


@pytest.mark.long
def test_tiny_chunks_and_a_pool_that_preempts(tmp_path, expected):
    with Server(SMOL, tmp_path, "--chunked-prefill-size", 7, "--max-total-tokens", 144) as server:
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        replies = server.post(
            "/generate",
            input_ids=tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, return_dict=False
            ),
            sampling_params={"temperature": 0, "max_new_tokens": LENGTH},
            return_logprob=True,
        )
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for reply, (text, logprobs) in zip(replies, expected.values(), strict=True):
        assert reply["text"] == text
        scores = [score for score, _, _ in reply["meta_info"]["output_token_logprobs"]]
        assert scores == pytest.approx(logprobs, abs=1e-3)
