"""Checkpoints that the real quantizers write, against `transformers` on those same files."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.engine import ask, random_prompt, start_engine
from tests.support.models import SMOL, save_model
from tests.support.quantized_comparison import logprobs_following

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
PACKAGES = ["llmcompressor==0.15.0", "auto-round==0.16.1", "nvidia-modelopt==0.49.0"]
ROOT = Path(__file__).parents[2]
TEXT = "The capital of France is Paris, and the river that runs through it is called the Seine."


@pytest.fixture(scope="module")
def python():
    """The Python of the quantizers' own virtual environment, which borrows our torch."""
    home = Path(sys.prefix, "quantizers", "_".join(PACKAGES).replace("==", "-"))
    if not (home / "done").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        (packages,) = home.glob("lib/*/site-packages")
        (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([home / "bin/pip", "install", "-q", "--no-compile", *PACKAGES], check=True)
        (home / "done").touch()
    return home / "bin/python"


def assert_equals_transformers(python, recipe, model, folder, prompt):
    command = [python, "-m", "tests.support.quantizers", recipe, model, folder, *map(str, prompt)]
    subprocess.run(
        command, cwd=folder.parent, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )
    (expected,) = folder.rglob("logprobs.json")
    engine = start_engine(expected.parent, dtype="float32")
    assert engine.registry.weights.tensors["model.layers.1.mlp.up_proj.weight"].itemsize == 1
    rows = torch.load(expected.with_name("inputs.pt"))
    logprobs = logprobs_following(rows, engine, ask(prompt, 0, prompt_from=0))
    assert logprobs == pytest.approx(json.loads(expected.read_text()), abs=1e-3)


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC", "NVFP4"])
def test_smollm2_from_llmcompressor(python, tmp_path, scheme):
    prompt = AutoTokenizer.from_pretrained(SMOL).encode(TEXT)
    assert_equals_transformers(python, scheme, SMOL, tmp_path / "quantized", prompt)


@pytest.mark.parametrize(
    "recipe",
    [
        "auto_round:auto_gptq",
        "auto_round:auto_awq",
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "NVFP4_DEFAULT_CFG",
    ],
)
def test_a_small_model_from_auto_round_or_modelopt(python, tmp_path, recipe):
    model = save_model(tmp_path / "base", num_key_value_heads=4)
    assert_equals_transformers(python, recipe, model, tmp_path / "quantized", random_prompt(40, 0))
