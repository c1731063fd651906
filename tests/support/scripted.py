"""A real checkpoint that says what it is told to: each token has one likeliest successor."""

import json
from itertools import pairwise

import torch
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import END, save_model
from tests.support.server import Server

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}MARK"
    "{{ call.id }} {{ call.function.arguments.a }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ reasoning_effort }}{{ cue }}"
    "{% if enable_thinking is false %}<think></think>\n{% endif %}{{ last }}{% endif %}"
)
SCRIPTS = [
    ["@calls", "<thi", "nk>\nTwo of", " them.\n</th", "ink>\n\nOne moment.\n<tool",
     '_call>\n{"name": "ad',
     'd", "arguments": {"a"', ': 1}}\n</tool_call>\n<tool_call>{"name": "now"}</tool', "_call>\n"],
    ["@opened<think>", "Still thinking", ".</think>Four"],
    ["@mention", "Write <tool_call>", " to call one."],
    ["@broken", '<tool_call>{"name": "add", "arguments": {"a": '],
    ["@patch", '<tool_call>\n{"name": "files__patch", "argu',
     'ments": {"input": "*** A\\n+', 'b \\"c\\""}}\n</tool_call>'],
    ["@endless", "<think>Well", ", well"],
]  # fmt: skip


def save_scripted_model(folder, template, scripts, special=(), **shape):
    """Saves a model that follows scripts: each is a cue, and the pieces of text after it.

    Each piece becomes one token, and so may stand in only one place.
    """
    save_model(folder, vocab_size=512, hidden_size=128, tie_word_embeddings=False, **shape)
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


def serve_scripts(folder, mark="<tool_call>", scripts=SCRIPTS, special=()):
    model = save_scripted_model(folder / "model", TEMPLATE.replace("MARK", mark), scripts, special)
    return Server(model, folder)


def cue(name):
    return {"temperature": 0, "chat_template_kwargs": {"cue": name}}


def named_events(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    *frames, rest = response.text.replace(": wait\n\n", "").split("\n\n")
    pairs = [frame.split("\ndata: ") for frame in frames]
    events = [json.loads(data) for _, data in pairs]
    assert ([name for name, _ in pairs], rest) == ([f"event: {e['type']}" for e in events], "")
    return events
