"""A model's shape for the GPU's tests, and the measure of an engine's rounding error."""

import torch

from tests.support.models import Reference

SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "dtype": torch.bfloat16,
}


def load_references(folder):
    """Returns `transformers`' model on the GPU twice: in float32, and in bfloat16."""
    return Reference(folder, torch.float32, "cuda"), Reference(folder, torch.bfloat16, "cuda")


def logprob_errors(exact, rounded, requests, replies):
    """Returns how far each logprob is from `exact`'s: for the replies, and for `rounded`."""
    ours = []
    theirs = []
    for fields, reply in zip(requests, replies, strict=True):
        tokens = fields["prompt"] + reply.tokens
        num_logprobs = len(reply.logprobs)
        truth = exact.logprobs(tokens)[-num_logprobs:]
        ours.append((torch.tensor(reply.logprobs) - truth).abs())
        theirs.append((rounded.logprobs(tokens)[-num_logprobs:] - truth).abs())
    return torch.cat(ours), torch.cat(theirs)


def assert_as_near_as_bfloat16(folder, requests, replies):
    """Compares the errors by quantiles, since a near tie between experts falls either way."""
    exact, rounded = load_references(folder)
    ours, theirs = logprob_errors(exact, rounded, requests, replies)
    for quantile in 0.5, 0.9:
        assert ours.quantile(quantile) < 1.5 * theirs.quantile(quantile)
