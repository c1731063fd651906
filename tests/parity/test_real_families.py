"""Published weights of several families and of the Transformers backend, through the API."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw

from tests.support.media import data_url, image_file
from tests.support.models import Reference
from tests.support.server import Server

pytestmark = pytest.mark.long
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


def greedy_text(auto, name, inputs, count):
    model = auto.from_pretrained(name, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
    new = tokens[inputs["input_ids"].shape[1] :]
    return hf.AutoTokenizer.from_pretrained(name).decode(new, skip_special_tokens=True)


def reply(server, messages, count, **more):
    return server.openai.chat.completions.create(
        model="default", messages=messages, temperature=0, max_tokens=count, **more
    ).choices[0]


def test_granite_moe_and_its_tool_calls(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = hf.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = greedy_text(hf.AutoModelForCausalLM, name, inputs, 40)
    with Server(name, tmp_path, "--context-length", 2048, "--max-loras-per-batch", 0) as server:
        assert reply(server, messages, 40).message.content == expected
        messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
        choice = reply(server, messages, 60, tools=[WEATHER], tool_choice="auto")
        assert choice.finish_reason == "tool_calls", choice.message.content
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            {"city": "Oslo"},
        )
        messages += [choice.message.model_dump(), {"role": "tool", "content": '{"celsius": -17}'}]
        tokens = server.post("/tokenize", messages=messages, tools=[WEATHER])["tokens"]
        assert '"city": "Oslo"' in server.post("/detokenize", tokens=tokens)["text"]
        assert "17" in reply(server, messages, 40, tools=[WEATHER]).message.content


def test_smolvlm_on_an_image(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).ellipse((320, 20, 480, 180), "red")
    question = {"type": "text", "text": "Describe the shape and its colour."}
    processor = hf.AutoProcessor.from_pretrained(name)
    messages = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    expected = greedy_text(hf.AutoModelForImageTextToText, name, inputs, 24)
    messages[0]["content"][0] = {
        "type": "image_url",
        "image_url": {"url": data_url(image_file(image))},
    }
    with Server(name, tmp_path) as server:
        assert [reply(server, messages, 24).message.content for _ in range(2)] == [expected] * 2
    assert "circle" in expected


@pytest.mark.parametrize("name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_logprobs_of_a_chat(name, tmp_path):
    """The server and the reference run in turn, since two copies in float32 may not fit."""
    messages = [
        {"role": "system", "content": "Answer briefly. /no_think /system_override"},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    prompt = hf.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    with Server(name, tmp_path, "--context-length", 512, "--max-loras-per-batch", 0) as server:
        result = server.post(
            "/generate",
            input_ids=prompt,
            sampling_params={"temperature": 0, "max_new_tokens": 10},
            return_logprob=True,
            logprob_start_len=0,
        )
        assert "on the Transformers backend" not in server.log
    meta = result["meta_info"]
    logprobs, tokens, _ = zip(
        *meta["input_token_logprobs"], *meta["output_token_logprobs"], strict=True
    )
    expected = Reference(name).logprobs(list(tokens)).tolist()
    assert list(logprobs[1:]) == pytest.approx(expected, abs=1e-3)
    assert "Paris" in result["text"]


def test_gpt2_on_the_transformers_backend(tmp_path):
    name, prompt = "openai-community/gpt2", "The history of the bicycle begins"
    inputs = hf.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    expected = greedy_text(hf.AutoModelForCausalLM, name, inputs, 40)
    with Server(name, tmp_path) as server:
        made = server.post("/v1/completions", prompt=prompt, temperature=0, max_tokens=40)
        assert made["choices"][0]["text"] == expected
        assert "Running GPT2LMHeadModel on the Transformers backend" in server.log
