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

HIDDEN_SIZE = 64
INTERMEDIATE_SIZE = 80
DRAFT_VOCAB_SIZE = 330
ROPE_THETA = 500.0


def save_lookalike(model, folder, noise):
    """Saves a noisy copy of `model`, as a draft model that mostly agrees with it."""
    shutil.copytree(model, folder)
    torch.manual_seed(1)
    tensors = load_file(model / "model.safetensors")
    changed = {name: t + noise * t.std() * torch.randn_like(t) for name, t in tensors.items()}
    save_file(changed, folder / "model.safetensors")
    return folder


def save_eagle(folder, pickled=False, hidden=HIDDEN_SIZE, head_dim=8, **changes):
    """Saves a random EAGLE-3 head in the layout of the published ones. Returns its tensors."""
    torch.manual_seed(2)
    shapes = {
        "fc": (hidden, 3 * hidden),
        "lm_head": (DRAFT_VOCAB_SIZE, hidden),
        "midlayer.self_attn.q_proj": (4 * head_dim, 2 * hidden),
        "midlayer.self_attn.k_proj": (head_dim, 2 * hidden),
        "midlayer.self_attn.v_proj": (head_dim, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, 4 * head_dim),
        "midlayer.mlp.gate_proj": (INTERMEDIATE_SIZE, hidden),
        "midlayer.mlp.up_proj": (INTERMEDIATE_SIZE, hidden),
        "midlayer.mlp.down_proj": (hidden, INTERMEDIATE_SIZE),
    }
    tensors = {f"{name}.weight": torch.randn(s) * 1.5 / s[1] ** 0.5 for name, s in shapes.items()}
    for name in "hidden_norm", "input_layernorm", "post_attention_layernorm":
        tensors[f"midlayer.{name}.weight"] = 1 + torch.randn(hidden) / 5
    ids = torch.randperm(ROWS)[:DRAFT_VOCAB_SIZE].sort().values
    tensors["norm.weight"] = 1 + torch.randn(hidden) / 5
    tensors["d2t"] = ids - torch.arange(DRAFT_VOCAB_SIZE)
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
        "intermediate_size": INTERMEDIATE_SIZE,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": head_dim,
        "vocab_size": ROWS,
        "draft_vocab_size": DRAFT_VOCAB_SIZE,
        "rope_theta": ROPE_THETA,
        "rms_norm_eps": 1e-5,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return tensors


def save_speculator(folder, layer, **options):
    """Saves a random EAGLE-3 head as the speculators library does, with its own embeddings."""
    tensors = save_eagle(folder)
    num_aux = len(options.get("eagle_aux_hidden_state_layer_ids", "abc"))
    tensors["fc.weight"] = tensors["fc.weight"][:, : num_aux * HIDDEN_SIZE].contiguous()
    tensors["embed_tokens.weight"] = torch.randn(ROWS, HIDDEN_SIZE)
    sizes = {}
    if layer["model_type"] == "qwen3":
        sizes |= {f"midlayer.self_attn.{name}_norm": 8 for name in "qk"}
    if options.get("norm_before_fc"):
        sizes["input_norm"] = num_aux * HIDDEN_SIZE
    if options.get("fc_norm"):
        sizes |= {f"fc_norm.{index}": HIDDEN_SIZE for index in range(num_aux)}
    tensors |= {f"{name}.weight": 1 + torch.randn(size) / 5 for name, size in sizes.items()}
    renamed = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    flat = json.loads((folder / "config.json").read_text())
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": flat.pop("draft_vocab_size"),
        "transformer_layer_config": flat | layer,
    }
    (folder / "config.json").write_text(json.dumps(config | options))
    return tensors


@torch.no_grad()
def eagle_logits(tensors, model, layers, tokens, drafts, window=10**6, **options):
    """The head's logits after `tokens + drafts`. The main model has seen all `tokens` but one."""

    def weight(name):
        return tensors[f"{name}.weight"]

    def norm(x, name):
        """Does nothing where the head has no such norm."""
        scale = tensors.get(f"{name}.weight")
        return x if scale is None else F.rms_norm(x, scale.shape, scale, 1e-5)

    def heads(x, name):
        x = (x @ weight(f"midlayer.self_attn.{name}").T).unflatten(1, (-1, 8)).transpose(0, 1)
        return norm(x, f"midlayer.self_attn.{name[0]}_norm")

    def rotate(x):
        angles = torch.outer(torch.arange(x.shape[1]), ROPE_THETA ** -(torch.arange(4) / 4))
        rotated = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([rotated.real, rotated.imag], -1)

    def layer(states, ids):
        embeddings = tensors.get("embed_tokens.weight", model.get_input_embeddings().weight)
        embedded = norm(embeddings[ids], "midlayer.input_layernorm")
        x = torch.cat([embedded, norm(states, "midlayer.hidden_norm")], 1)
        if options.get("norm_before_residual"):
            states = x[:, HIDDEN_SIZE:]
        q = rotate(heads(x, "q_proj"))
        k = rotate(heads(x, "k_proj"))
        v = heads(x, "v_proj")
        mask = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - window)
        attended = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = states + attended.transpose(0, 1).flatten(1) @ weight("midlayer.self_attn.o_proj").T
        normed = norm(x, "midlayer.post_attention_layernorm")
        gate, up = (normed @ weight(f"midlayer.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (F.silu(gate) * up) @ weight("midlayer.mlp.down_proj").T
        return norm(x, "norm") if options.get("norm_output") else x

    inputs = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    parts = [norm(inputs[index][0], f"fc_norm.{part}") for part, index in enumerate(layers)]
    states = norm(torch.cat(parts, 1), "input_norm") @ weight("fc").T
    for count in range(len(drafts) + 1):
        states = torch.cat([states, layer(states, tokens[1:] + drafts[:count])[-1:]])
    logits = torch.full([ROWS], -torch.inf)
    last = states[-1] if options.get("norm_output") else norm(states[-1], "norm")
    logits[tensors["t2d"]] = last @ weight("lm_head").T
    return logits


def watch_drafts(engine, monkeypatch):
    """Collects (accepted tokens, drafts so far, logits) of every draft that the model makes."""
    drafter = engine.runner.drafter
    seen = []
    logits = drafter._model.compute_logits

    def watched(hidden, lora):
        out = logits(hidden, lora)
        for slot, end, row in zip(drafter._batch.slots, drafter._batch.ends, out, strict=False):
            tokens = drafter._slots.tokens[slot, :end].tolist()
            num_accepted = int(drafter._slots.computed[slot]) + 1
            seen.append((tokens[:num_accepted], tokens[num_accepted:], row.clone()))
        return out

    monkeypatch.setattr(drafter._model, "compute_logits", watched)
    return seen


def hot_requests(prefix):
    """Requests so hot that the noise decides, so even a random head's drafts are often accepted."""
    prompts = prefix + random_prompt(20, 0), random_prompt(1, 1), prefix + random_prompt(3, 2)
    return [ask(prompt, 24, temperature=5.0, seed=i) for i, prompt in enumerate(prompts)]


def add_mtp(folder, model):
    """Adds an MTP head with a copy of a DeepSeek model's last layer. Returns its reference."""
    num_layers = model.config.num_hidden_layers
    hidden = model.config.hidden_size
    last_prefix = f"model.layers.{num_layers - 1}."
    head_prefix = f"model.layers.{num_layers}."
    head_weights = {
        name: 1 + torch.randn(hidden) / 5 for name in ("enorm", "hnorm", "shared_head.norm")
    }
    head_weights["eh_proj"] = torch.randn(hidden, 2 * hidden) / hidden**0.5
    head_weights["embed_tokens"] = head_weights["shared_head.head"] = model.lm_head.weight.data

    def add(tensors):
        tensors |= {
            k.replace(last_prefix, head_prefix): v.clone()
            for k, v in tensors.items()
            if last_prefix in k
        }
        tensors |= {
            f"{head_prefix}{name}.weight": tensor.clone() for name, tensor in head_weights.items()
        }

    edit_tensors(folder, add)
    edit_config(folder, num_nextn_predict_layers=1)
    head = deepcopy(model.model)
    head.layers = head.layers[-1:]
    head.norm.weight.data = head_weights["shared_head.norm"]

    @torch.no_grad()
    def logits(tokens, drafts):
        states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        for length in range(len(drafts) + 1):
            inputs = {
                "enorm": head.embed_tokens.weight[tokens[1:] + drafts[:length]],
                "hnorm": states,
            }
            both = [
                F.rms_norm(x, [hidden], head_weights[n], model.config.rms_norm_eps)
                for n, x in inputs.items()
            ]
            x = torch.cat(both, 1) @ head_weights["eh_proj"].T
            out = head(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
            states = torch.cat([states, out[-1:]])
        return model.lm_head(states[-1])

    return logits
