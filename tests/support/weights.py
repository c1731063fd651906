"""Changed checkpoints, and checks of which weights a server is serving."""

import base64
import json
import shutil

import torch
from safetensors.torch import load_file, save, save_file

from tests.support.server import read_to_end

PROMPT = list(range(5, 45))
NORM = "model.norm.weight"
UP = "model.layers.0.mlp.up_proj.weight"
FROM_TENSORS = "/update_weights_from_tensor"
FROM_DISK = "/update_weights_from_disk"


def perturbed(base, folder, seed):
    """Copies a checkpoint to `folder`, with noise on every tensor."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    torch.manual_seed(seed)
    tensors = load_file(base / "model.safetensors")
    save_file(
        {k: v + 0.03 * torch.randn_like(v) for k, v in tensors.items()},
        folder / "model.safetensors",
    )
    return folder


def tensors_of(folder, *names):
    """These tensors of a checkpoint, or with no names, all."""
    tensors = load_file(folder / "model.safetensors")
    return {name: tensors[name].clone() for name in names or tensors}


def payload(tensors, **more):
    """A body for `FROM_TENSORS`."""
    return {"serialized_named_tensors": [base64.b64encode(save(tensors)).decode()], **more}


def probe(server, **more):
    """Generates a few tokens, cached or not. Returns the version, the tokens and their logprobs."""
    params = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    reply = server.post(
        "/generate", input_ids=PROMPT, sampling_params=params, return_logprob=True, **more
    )
    logprobs = [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
    return reply["meta_info"]["weight_version"], reply["output_ids"], logprobs


def assert_serves(server, label, logprobs, **more):
    """`logprobs` is the reference: from tokens, to the logprob of each but the first."""
    served_label, tokens, served_logprobs = probe(server, **more)
    assert served_label == label
    expected = torch.as_tensor(logprobs(PROMPT + tokens))[-len(tokens) :]
    assert (torch.tensor(served_logprobs) - expected).abs().max() < 1e-4


def rollout(http, max_new_tokens=10**5, **more):
    """A greedy reply with logprobs. By default it goes on until it is aborted."""
    params = {"max_new_tokens": max_new_tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True}
    return http.post("/generate", json=body | more).json()


def versions_of(reply):
    """The labels of the weight versions that made a reply's tokens, in order."""
    meta = reply["meta_info"]
    return [span["version"] for span in meta.get("weight_versions", ())] or [meta["weight_version"]]


def read_reply(connection):
    """The successful reply on a connection from `send_and_hold`."""
    head, _, body = read_to_end(connection).partition("\r\n\r\n")
    assert head.startswith("HTTP/1.1 200"), body
    return json.loads(body)
