"""Runs the programs in `examples/` on tiny models, and under `long` on real ones."""

import json
import re
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.adapters import save_adapter
from tests.support.media import MediaModel, data_url
from tests.support.models import SMOL, save_model
from tests.support.server import ADMIN_KEY, KEY, ROOT, Server, environment

GREEDY = "--preferred-sampling-params", json.dumps({"temperature": 0})
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAPITAL = "What is the capital of France?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny model with enough context for a prompt that describes a tool."""
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(model, tmp_path_factory.mktemp("server"), *GREEDY) as server:
        yield server


def run_example(server, name, *args):
    env = environment(
        OPENAI_BASE_URL=f"{server.url}/v1",
        OPENAI_API_KEY=KEY,
        APPLIANCE_ADMIN_URL=server.admin_url,
        APPLIANCE_ADMIN_API_KEY=ADMIN_KEY,
        PYTHONUTF8="1",
    )
    program = [sys.executable, ROOT / "examples" / f"{name}.py", *args]
    return subprocess.run(program, env=env, capture_output=True)


def output_of(server, name, *args):
    done = run_example(server, name, *args)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()  # Text mode would rewrite a random model's carriage returns.


def chat(server, content, max_tokens, model="default"):
    messages = [{"role": "user", "content": content}]
    return server.openai.chat.completions.create(
        model=model, messages=messages, max_tokens=max_tokens
    )


def answer(server, content, max_tokens, model="default"):
    text = chat(server, content, max_tokens, model).choices[0].message.content
    assert text
    return text


def save_red_image(folder):
    Image.new("RGB", (512, 128), "red").save(folder / "red.png")
    return folder / "red.png"


def test_streaming_prints_the_whole_answer_and_its_usage(server):
    response = chat(server, CAPITAL, 100)
    counts = f"[{response.usage.prompt_tokens} tokens in, {response.usage.completion_tokens} out]"
    expected = f"{response.choices[0].message.content}\n{counts}\n"
    assert output_of(server, "streaming", CAPITAL) == expected


def test_tool_calling_runs_the_call_and_sends_its_result_back(server):
    call, final_answer = output_of(server, "tool_calling", "How warm is it?").split("\n", 1)
    pattern = r"get_temperature\(\{'city': '(\w+)'\}\) -> It is \d+ degrees Celsius in \1\."
    assert re.fullmatch(pattern, call)
    assert final_answer.strip() not in ("", "None")


def test_json_schema_prints_a_valid_review(server):
    pattern = r"Review\(product=.*, sentiment='(positive|neutral|negative)', stars=[1-5]\)\n"
    assert re.fullmatch(pattern, output_of(server, "json_schema", "It works."))


def test_lora_adapter_uploads_the_adapter_and_gets_its_answer(server, model, tmp_path):
    save_adapter(model, tmp_path, strength=0.5)
    printed = output_of(server, "lora_adapter", "support", tmp_path, CAPITAL)
    base_answer = answer(server, CAPITAL, 50)
    adapter_answer = answer(server, CAPITAL, 50, model="support")
    assert base_answer != adapter_answer
    assert printed == f"default: {base_answer}\nsupport: {adapter_answer}\n"


def test_batch_prints_the_answers_in_order_and_reports_a_failed_row(server):
    done = run_example(server, "batch", CAPITAL, "too long " * 2000, "Why?")
    expected = f"question-1: {answer(server, CAPITAL, 50)}\n"
    expected += f"question-3: {answer(server, 'Why?', 50)}\n"
    assert done.stdout.decode() == expected
    assert done.returncode == 1
    assert b"question-2" in done.stderr


@pytest.mark.long
def test_image_sends_the_file(tmp_path):
    MediaModel(tmp_path / "model", "llava")
    image = save_red_image(tmp_path)
    content = [
        {"type": "image_url", "image_url": {"url": data_url(image.read_bytes())}},
        {"type": "text", "text": "What is it?"},
    ]
    with Server(tmp_path / "model", tmp_path, *GREEDY) as server:
        printed = output_of(server, "image", image, "What is it?")
        assert printed == answer(server, content, 100) + "\n"
        assert printed != answer(server, "What is it?", 100) + "\n"


@pytest.mark.long
def test_a_real_text_model_gives_sensible_answers(tmp_path):
    save_adapter(SMOL, tmp_path / "adapter", strength=0.01)
    with Server(SMOL, tmp_path, *GREEDY) as server:
        assert "Paris" in output_of(server, "streaming", CAPITAL)
        assert "Paris" in output_of(server, "batch", CAPITAL)
        assert "{'city': 'Oslo'}" in output_of(server, "tool_calling", "How warm is it in Oslo?")
        assert "'positive'" in output_of(server, "json_schema", "I love this kettle. Five stars!")
        both = output_of(server, "lora_adapter", "support", tmp_path / "adapter", CAPITAL)
        assert re.search(r"^default: .*Paris.*^support: .*Paris", both, re.S | re.M)


@pytest.mark.long
def test_a_real_vision_model_sees_the_image(tmp_path):
    with Server(SMOL_VLM, tmp_path, *GREEDY) as server:
        printed = output_of(server, "image", save_red_image(tmp_path), "What color is this image?")
    assert "red" in printed.lower()
