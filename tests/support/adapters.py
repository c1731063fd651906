"""Adapters that PEFT makes and saves, and PEFT as the reference."""

import json
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import Reference

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EVERYTHING = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj embed_tokens lm_head".split()  # noqa: SIM905
# Each option of `LoraConfig` that we compute.
OPTIONS = {
    "plain": {},
    "all-linear": {"target_modules": "all-linear", "r": 16, "lora_alpha": 32, "lora_dropout": 0.5},
    "subset": {"target_modules": ["k_proj", "up_proj"], "r": 1, "lora_alpha": 1.5},
    "rslora": {"target_modules": ["o_proj", "gate_proj"], "r": 37, "use_rslora": True},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"v_proj": 3, r"^model.layers.1.mlp.*": 20},
        "alpha_pattern": {r"layers.0.self_attn.[qv]_proj": 2},
    },
    "layers": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "regex": {
        "target_modules": r".*layers\.[01]\.(mlp|self_attn)\.\w+_proj",
        "exclude_modules": ["up_proj"],
    },
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head", "v_proj"], "r": 5},
    "everything": {"target_modules": EVERYTHING, "r": 4, "task_type": "CAUSAL_LM"},
    "tied": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "gaussian": {"init_lora_weights": "gaussian", "fan_in_fan_out": True},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "nora": {"init_lora_weights": "nora"},
    "mica": {"init_lora_weights": "mica", "layers_to_transform": 0},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "float64": {"dtype": torch.float64},
    "float8": {"dtype": torch.float8_e4m3fn},
    "pickle": {"pickled": True, "target_modules": ["q_proj", "lm_head"]},
}


def save_adapter(base, folder, seed=0, dtype=None, pickled=False, strength=0.1, **options):
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(Reference(base).model, peft.LoraConfig(**options))
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, strength)
        model.save_pretrained(folder, safe_serialization=not pickled)
    if dtype:
        edit(folder, lambda tensors: tensors.update({k: v.to(dtype) for k, v in tensors.items()}))
    return folder


def edit(folder, change=None, **config):
    """Changes a saved adapter's tensors with the function `change`, and its config."""
    if change:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        change(tensors)
        save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | config))
    return folder


def adapted(base, folder, **options):
    """Returns the reference model with the adapter in `folder`, or with none."""
    reference = Reference(base, **options)
    if folder:
        with warnings.catch_warnings(action="ignore"):
            reference.model = peft.PeftModel.from_pretrained(reference.model, folder).eval()
    return reference


def store_adapter(base, source, folder):
    """Stores an adapter as admin does, for an engine with no admin. Returns its digest."""
    from admin.adapters.store import AdapterStore
    from admin.import_roots import ImportRoots
    from appliance.config.admin import ImportConfig
    from appliance.config.settings import Settings
    from appliance.frontend.startup.model import read_model

    model, _ = read_model(str(base), Settings())
    store = AdapterStore(folder, ImportConfig(model, "", [], [], [], 256, 2**30, 10))
    with store.prepare(str(source), ImportRoots([source])) as draft:
        store.keep(draft)
    return draft.digest
