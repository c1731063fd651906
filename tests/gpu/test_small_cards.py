"""A small GPU, simulated by taking a large one's other memory. Nothing else may use the GPU."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.cards import SHAPES, SMALL_CARDS
from tests.support.server import Server


@pytest.fixture
def card(request):
    torch.cuda.empty_cache()
    spare = torch.cuda.mem_get_info()[0] - request.param.usable_bytes
    if spare < 0:
        pytest.skip("this GPU is smaller")
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    yield request.param
    del ballast
    torch.cuda.empty_cache()


def heaviest_traffic(server, pool_tokens):
    """Full batches that ask for everything, shared prefixes, and a prompt as long as the pool."""
    params = {"max_new_tokens": 20, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.1}
    prompts = [[i + 1] * (9000 if i == 200 else 40) for i in range(260)]
    prompts += [[7] * 1500 + [i + 1] * (10 + 7 * i) for i in range(100)]
    prompts.append([9] * (pool_tokens - 20))
    logprob_fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 5}
    replies = server.post(
        "/generate", input_ids=prompts[:260], sampling_params=params, **logprob_fields
    )
    replies += server.post("/generate", input_ids=prompts[260:], sampling_params=params)
    assert [len(reply["output_ids"]) for reply in replies] == [20] * len(prompts)


@pytest.mark.parametrize("card", SMALL_CARDS.values(), ids=SMALL_CARDS, indirect=True)
def test_a_small_gpu_has_memory_for_a_useful_pool_and_for_its_heaviest_step(card, tmp_path):
    flags = ["--load-format", "dummy", "--skip-tokenizer-init"]
    flags += ["--json-model-override-args", json.dumps(card.overrides)]
    with (
        Server(SHAPES / card.shape, tmp_path, *flags, device="cuda") as server,
        ThreadPoolExecutor() as threads,
    ):
        pool_tokens = server.http.get("/server_info").json()["max_total_num_tokens"]
        free = [torch.cuda.mem_get_info()[0]]
        traffic = threads.submit(heaviest_traffic, server, pool_tokens)
        while not traffic.done():
            free.append(torch.cuda.mem_get_info()[0])
            time.sleep(0.05)
        traffic.result()
    print(f"{pool_tokens:,} tokens; MiB free: {free[0] >> 20} when ready, least {min(free) >> 20}")
    assert pool_tokens >= card.min_pool_tokens
    assert "out of memory" not in server.log.lower()
    assert "FlashInfer" not in server.log
