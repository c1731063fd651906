"""Changed checkpoints, and what a server's weights give."""

import base64
import shutil

import torch
from safetensors.torch import load_file, save, save_file

PROMPT = list(range(5, 45))
NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


def perturbed(base, folder, seed):
    shutil.copytree(base, folder, dirs_exist_ok=True)
    torch.manual_seed(seed)
    tensors = load_file(base / "model.safetensors")
    save_file(
        {k: v + 0.03 * torch.randn_like(v) for k, v in tensors.items()},
        folder / "model.safetensors",
    )
    return folder


def tensors_of(folder, *names):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensors[name].clone() for name in names or tensors}


def payload(tensors, **more):
    return {"serialized_named_tensors": [base64.b64encode(save(tensors)).decode()], **more}


def probe(server, **more):
    """The label, and the tokens and their logprobs, with whatever the cache holds."""
    params = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    reply = server.post(
        "/generate", input_ids=PROMPT, sampling_params=params, return_logprob=True, **more
    )
    scores = [score for score, _, _ in reply["meta_info"]["output_token_logprobs"]]
    return reply["meta_info"]["weight_version"], reply["output_ids"], scores


def assert_serves(server, label, logprobs, **more):
    """`logprobs` is the reference: from tokens, to the logprob of each but the first."""
    found, tokens, scores = probe(server, **more)
    assert found == label
    expected = torch.as_tensor(logprobs(PROMPT + tokens))[-len(tokens) :]
    assert (torch.tensor(scores) - expected).abs().max() < 1e-4
