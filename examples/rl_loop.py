"""A small RL loop on the CPU: sample, reward, one optimiser step, broadcast.

The model learns to work the sea into its sentences. Start the server, and then this:

    appliance serve --trusted-network 127.0.0.1
    python examples/rl_loop.py
"""

import argparse
import json
import re
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = [{"role": "user", "content": "Describe a beautiful place in one sentence."}]
GROUP = "rl-loop"
NUM_SAMPLES = 16
NUM_OUTPUT_TOKENS = 16
SEA = re.compile(r"\b(sea|ocean|beach|wave|water|coast|shore|sand|island|lake|river)", re.I)


def reward(text: str) -> float:
    """Counts the different words of the sea in a text."""
    return float(len({word.lower() for word in SEA.findall(text)}))


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def join_process_group(url: str, pool: ThreadPoolExecutor) -> Any:
    """Forms a process group with the server. The trainer is rank 0, and hosts the store."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    body = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    joined = pool.submit(
        call, f"{url}/init_weights_update_group", body | {"group_name": GROUP, "backend": "gloo"}
    )
    store: Any = TCPStore(
        "127.0.0.1", port, world_size=2, is_master=True, master_listen_fd=listener.detach()
    )
    for prefix in GROUP, f"{GROUP}/", "cpu/":  # As torch's own helper nests them.
        store = PrefixStore(prefix, store)
    group = dist.ProcessGroupGloo(store, 0, 2, timedelta(minutes=5))
    joined.result()
    return group


def push_weights(url: str, pool: ThreadPoolExecutor, group: Any, model: Any, version: str) -> None:
    """Broadcasts the model's weights to the server, and waits until it serves them."""
    tensors = {name: value.detach() for name, value in model.named_parameters()}
    body = {
        "group_name": GROUP,
        "names": list(tensors),
        "dtypes": ["float32"] * len(tensors),
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
        "weight_version": version,
    }
    updated = pool.submit(call, f"{url}/update_weights_from_distributed", body)
    for tensor in tensors.values():
        group.broadcast(tensor, 0).wait()
    updated.result()


def main(url: str, steps: int) -> None:
    name = call(f"{url}/model_info")["model_path"]
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-5)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    with ThreadPoolExecutor() as pool:
        group = join_process_group(url, pool)
        push_weights(url, pool, group, model, "step-0")
        for step in range(1, steps + 1):
            params = {
                "n": NUM_SAMPLES,
                "max_new_tokens": NUM_OUTPUT_TOKENS,
                "ignore_eos": True,
                "seed": step,
            }
            body = {"input_ids": prompt, "sampling_params": params | {"temperature": 1}}
            samples = call(f"{url}/generate", body)
            rewards = torch.tensor([reward(sample["text"]) for sample in samples])
            version = samples[0]["meta_info"]["weight_version"]
            best = int(rewards.argmax())
            print(f"{version}: reward {rewards.mean():.2f}  {samples[best]['text']!r}", flush=True)

            tokens = torch.tensor([prompt + sample["output_ids"] for sample in samples])
            logits = model(tokens[:, :-1], logits_to_keep=NUM_OUTPUT_TOKENS).logits
            output_ids = tokens[:, -NUM_OUTPUT_TOKENS:, None]
            logprobs = logits.log_softmax(-1).gather(2, output_ids).mean((1, 2))
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            (-advantages * logprobs).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            push_weights(url, pool, group, model, f"step-{step}")
        call(f"{url}/destroy_weights_update_group", {"group_name": GROUP})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--steps", type=int, default=10)
    main(**vars(parser.parse_args()))
