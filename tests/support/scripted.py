"""A real checkpoint that says what it is told to: each token has one likeliest successor."""

from itertools import pairwise

import torch
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import END, save_model


def save_scripted_model(folder, template, scripts, special=()):
    """A script is a cue and the pieces that follow it. A piece stands in only one place."""
    save_model(folder, vocab_size=512, hidden_size=128, tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pieces = [piece for script in scripts for piece in script]
    tokenizer.add_tokens([AddedToken(p, special=p in special, normalized=False) for p in pieces])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.fill_(1)
            elif "embed" not in name:
                parameter.zero_()
        vectors = torch.nn.functional.normalize(model.model.embed_tokens.weight, dim=1)
        for script in scripts:
            for token, successor in pairwise([*tokenizer.convert_tokens_to_ids(script), END]):
                model.lm_head.weight[successor] += 10 * vectors[token]
    model.save_pretrained(folder)
    return folder
