"""Small random draft models, and an EAGLE-3 head in plain torch as the reference."""

import json
import shutil
from copy import deepcopy

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.engine import ask, random_prompt
from tests.support.families import edit_config, edit_tensors
from tests.support.models import ROWS

HIDDEN, WIDTH, KNOWN, THETA = 64, 80, 330, 500.0


def save_lookalike(model, folder, noise):
    """A draft model that mostly agrees."""
    shutil.copytree(model, folder)
    torch.manual_seed(1)
    tensors = load_file(model / "model.safetensors")
    changed = {name: t + noise * t.std() * torch.randn_like(t) for name, t in tensors.items()}
    save_file(changed, folder / "model.safetensors")
    return folder


def save_eagle(folder, pickled=False, hidden=HIDDEN, head_dim=8, **changes):
    """In the layout of the published heads."""
    torch.manual_seed(2)
    shapes = {
        "fc": (hidden, 3 * hidden),
        "lm_head": (KNOWN, hidden),
        "midlayer.self_attn.q_proj": (4 * head_dim, 2 * hidden),
        "midlayer.self_attn.k_proj": (head_dim, 2 * hidden),
        "midlayer.self_attn.v_proj": (head_dim, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, 4 * head_dim),
        "midlayer.mlp.gate_proj": (WIDTH, hidden),
        "midlayer.mlp.up_proj": (WIDTH, hidden),
        "midlayer.mlp.down_proj": (hidden, WIDTH),
    }
    tensors = {f"{name}.weight": torch.randn(s) * 1.5 / s[1] ** 0.5 for name, s in shapes.items()}
    for name in "hidden_norm", "input_layernorm", "post_attention_layernorm":
        tensors[f"midlayer.{name}.weight"] = 1 + torch.randn(hidden) / 5
    ids = torch.randperm(ROWS)[:KNOWN].sort().values
    tensors["norm.weight"], tensors["d2t"] = 1 + torch.randn(hidden) / 5, ids - torch.arange(KNOWN)
    tensors["t2d"] = torch.isin(torch.arange(ROWS), ids)
    folder.mkdir()
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": head_dim,
        "vocab_size": ROWS,
        "draft_vocab_size": KNOWN,
        "rope_theta": THETA,
        "rms_norm_eps": 1e-5,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return tensors


@torch.no_grad()
def eagle_logits(tensors, model, layers, tokens, drafts):
    """For the token after `tokens + drafts`, where the main model has seen all tokens but one."""

    def weight(name):
        return tensors[f"{name}.weight"]

    def norm(x, name):
        return F.rms_norm(x, [HIDDEN], weight(name), 1e-5)

    def heads(x, name):
        return (x @ weight(f"midlayer.self_attn.{name}").T).unflatten(1, (-1, 8)).transpose(0, 1)

    def rotate(x):
        angles = torch.outer(torch.arange(x.shape[1]), THETA ** -(torch.arange(4) / 4))
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def layer(states, ids):
        embedded = norm(model.get_input_embeddings().weight[ids], "midlayer.input_layernorm")
        x = torch.cat([embedded, norm(states, "midlayer.hidden_norm")], 1)
        q, k, v = rotate(heads(x, "q_proj")), rotate(heads(x, "k_proj")), heads(x, "v_proj")
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = states + attended.transpose(0, 1).flatten(1) @ weight("midlayer.self_attn.o_proj").T
        normed = norm(x, "midlayer.post_attention_layernorm")
        gate, up = (normed @ weight(f"midlayer.mlp.{name}_proj").T for name in ("gate", "up"))
        return x + (F.silu(gate) * up) @ weight("midlayer.mlp.down_proj").T

    inputs = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    states = torch.cat([inputs[index][0] for index in layers], 1) @ weight("fc").T
    for count in range(len(drafts) + 1):
        states = torch.cat([states, layer(states, tokens[1:] + drafts[:count])[-1:]])
    logits = torch.full([ROWS], -torch.inf)
    logits[tensors["t2d"]] = norm(states[-1], "norm") @ weight("lm_head").T
    return logits


def watch_drafts(engine, monkeypatch):
    """Collects (settled tokens, drafts so far, logits) of every draft that the model makes."""
    drafter, seen = engine.runner.drafter, []
    logits = drafter._model.compute_logits

    def watched(hidden, lora):
        out = logits(hidden, lora)
        for slot, end, row in zip(drafter._batch.slots, drafter._batch.ends, out, strict=False):
            tokens = drafter._slots.tokens[slot, :end].tolist()
            settled = int(drafter._slots.computed[slot]) + 1
            seen.append((tokens[:settled], tokens[settled:], row.clone()))
        return out

    monkeypatch.setattr(drafter._model, "compute_logits", watched)
    return seen


def hot_crowd(stem):
    """The noise decides, so that even a random head's drafts often stand."""
    prompts = stem + random_prompt(20, 0), random_prompt(1, 1), stem + random_prompt(3, 2)
    return [ask(prompt, 24, temperature=5.0, seed=i) for i, prompt in enumerate(prompts)]


def add_mtp(folder, model):
    """Gives a DeepSeek checkpoint a head, whose layer copies its last. Returns the reference."""
    count, hidden = model.config.num_hidden_layers, model.config.hidden_size
    last, at = f"model.layers.{count - 1}.", f"model.layers.{count}."
    own = {name: 1 + torch.randn(hidden) / 5 for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj"] = torch.randn(hidden, 2 * hidden) / hidden**0.5
    own["embed_tokens"] = own["shared_head.head"] = model.lm_head.weight.data

    def add(tensors):
        tensors |= {k.replace(last, at): v.clone() for k, v in tensors.items() if last in k}
        tensors |= {f"{at}{name}.weight": tensor.clone() for name, tensor in own.items()}

    edit_tensors(folder, add)
    edit_config(folder, num_nextn_predict_layers=1)
    head = deepcopy(model.model)
    head.layers, head.norm.weight.data = head.layers[-1:], own["shared_head.norm"]

    @torch.no_grad()
    def logits(tokens, drafts):
        states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        for length in range(len(drafts) + 1):
            inputs = {
                "enorm": head.embed_tokens.weight[tokens[1:] + drafts[:length]],
                "hnorm": states,
            }
            both = [
                F.rms_norm(x, [hidden], own[n], model.config.rms_norm_eps)
                for n, x in inputs.items()
            ]
            x = torch.cat(both, 1) @ own["eh_proj"].T
            out = head(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
            states = torch.cat([states, out[-1:]])
        return model.lm_head(states[-1])

    return logits
