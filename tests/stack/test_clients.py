"""The clients that people use, against SmolLM2, with only the URL changed."""

import asyncio
import json
import subprocess
import sys
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.models import SMOL
from tests.support.schemas import replies_validate
from tests.support.server import KEY, Server, environment


class City(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Europe", "Asia", "Africa", "America", "Oceania"]
    is_capital: bool


class Weather(BaseModel):
    """Gets the weather in a city."""

    city: str = Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


ABOUT = [
    {"role": "user", "content": "Give the name and the continent of France's capital, as JSON."}
]
WEATHER = [{"role": "user", "content": "What is the weather in Paris, in celsius?"}]
QUICK = {"model": "default", "temperature": 0, "max_tokens": 100}
FACTS = [
    ("The capital of France is", ["Paris", "a spoon", "Berlin"], 0),
    ("Ice is frozen", ["wood", "water", "air and sand"], 1),
    ("A week has", ["purple days", "nine days", "seven days"], 2),
    ("Größe is a word in", ["German", "東京", "Spanish"], 0),
    ("The cube root of 343 is", ["7", "3", "9"], 0),
    ("Bees make", ["honey", "steel", "milk"], 0),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(SMOL, tmp_path_factory.mktemp("smol")) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.stack
def test_openais_parse_and_stream_helpers(server):
    chat = server.openai.chat.completions
    city = chat.parse(messages=ABOUT, response_format=City, **QUICK).choices[0].message.parsed
    assert isinstance(city, City)
    with chat.stream(messages=ABOUT, response_format=City, **QUICK) as stream:
        partials = [event.parsed for event in stream if event.type == "content.delta"]
    assert stream.get_final_completion().choices[0].message.parsed == city
    assert len(partials) > 5

    tools = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": "required"}
    tools |= {"parallel_tool_calls": False}
    (choice,) = chat.parse(messages=WEATHER, **tools, **QUICK).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")
    with chat.stream(messages=WEATHER, **tools, **QUICK) as stream:
        kinds = [event.type for event in stream]
    assert kinds.count("tool_calls.function.arguments.delta") > 3
    (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == call.function.parsed_arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "18 degrees"}
    after = chat.create(messages=[*WEATHER, choice.message, result], **QUICK | {"max_tokens": 8})
    assert after.choices[0].message.content


@pytest.mark.stack
def test_langchain(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, **QUICK)
    for method in "json_schema", "function_calling":
        assert isinstance(model.with_structured_output(City, method=method).invoke(ABOUT), City)
    bound = model.bind_tools([Weather], tool_choice="Weather")
    (call,) = bound.invoke(WEATHER).tool_calls
    assert (call["name"], Weather(**call["args"]).city) == ("Weather", "Paris")
    first, *rest = bound.stream(WEATHER)
    assert sum(rest, first).tool_calls[0]["args"] == call["args"]


@pytest.mark.long
def test_lm_eval_scores_as_it_does_on_transformers(server, tmp_path):
    rows = [{"question": q, "choices": choices, "label": label} for q, choices, label in FACTS]
    data = tmp_path / "facts.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))

    def evaluate(kind, arguments):
        flags = ["--model", kind, "--model_args", arguments, "--tasks", tmp_path / "facts.yaml"]
        flags += ["--device", "cpu", "--batch_size", 4, "--log_samples", "-o", tmp_path / kind]
        done = subprocess.run(
            [sys.executable, "-m", "lm_eval", *map(str, flags)],
            env=environment(OPENAI_API_KEY=KEY, HF_DATASETS_OFFLINE="1"),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        (results,), (samples,) = (
            (tmp_path / kind).rglob(f"{name}_*") for name in ("results", "samples")
        )
        answers = [a for line in samples.open() for a in json.loads(line)["filtered_resps"]]
        return json.loads(results.read_text())["results"], answers

    ours = evaluate("local-completions", f"model={SMOL},base_url={server.url}/v1/completions")
    theirs = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert ours[0] == theirs[0] and len(ours[1]) == 18
    assert [greedy for _, greedy in ours[1]] == [greedy for _, greedy in theirs[1]]
    assert [float(a[0]) for a in ours[1]] == pytest.approx(
        [float(a[0]) for a in theirs[1]], abs=1e-3
    )


@pytest.mark.long
def test_every_reply_of_a_real_model_that_stops_validates(server):
    stopped = replies_validate(server, count=220, max_tokens=300)
    print(f"{stopped} replies stopped")
    assert stopped >= 200


@pytest.mark.stack
def test_openais_responses(server):
    api = server.openai.responses
    quick = {"model": "default", "temperature": 0, "max_output_tokens": 100}
    first = api.parse(input=ABOUT, text_format=City, **quick)
    assert isinstance(first.output_parsed, City)
    with api.stream(
        input="Thanks!", previous_response_id=first.id, **quick | {"max_output_tokens": 12}
    ) as stream:
        events = [*stream]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == api.retrieve(events[0].response.id).output_text != ""


@pytest.mark.stack
def test_anthropics_client(server):
    import anthropic

    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
    quick = {"model": "default", "max_tokens": 100, "extra_body": {"top_k": 1}}
    tool = {
        "name": "weather",
        "description": "Gets the weather.",
        "input_schema": Weather.model_json_schema(),
    }
    forced = {
        "messages": WEATHER,
        "tools": [tool],
        "tool_choice": {"type": "tool", "name": "weather"},
    }
    unstreamed = client.messages.create(**forced, **quick)
    with client.messages.stream(**forced, **quick) as stream:
        streamed = stream.get_final_message()
    (use,) = unstreamed.content
    assert (unstreamed.stop_reason, Weather(**use.input).city) == ("tool_use", "Paris")
    assert (streamed.content[0].input, streamed.usage.output_tokens) == (
        use.input,
        unstreamed.usage.output_tokens,
    )
    counted = client.messages.count_tokens(model="default", **forced).input_tokens
    assert counted == unstreamed.usage.input_tokens + unstreamed.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "18 degrees"}
    turns = [
        *WEATHER,
        {"role": "assistant", "content": unstreamed.content},
        {"role": "user", "content": [result]},
    ]
    assert client.messages.create(messages=turns, **quick | {"max_tokens": 8}).content[0].text
    with pytest.raises(anthropic.NotFoundError, match="not served here"):
        client.messages.create(messages=WEATHER, **quick | {"model": "other"})


@pytest.mark.stack
def test_the_agents_sdk_runs_a_function_tool(server):
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """Gets the weather in a city."""
        cities.append(city)
        return "It is 18 degrees."

    async def talk():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            settings = agents.ModelSettings(temperature=0, tool_choice="weather", max_tokens=200)
            model = agents.OpenAIResponsesModel("default", client)
            agent = agents.Agent("Guide", model=model, tools=[weather], model_settings=settings)
            unstreamed = await agents.Runner.run(agent, WEATHER[0]["content"])
            streamed = agents.Runner.run_streamed(agent, WEATHER[0]["content"])
            async for _ in streamed.stream_events():
                pass
            return unstreamed.final_output, streamed.final_output

    unstreamed, streamed = asyncio.run(talk())
    assert (cities, unstreamed) == (["Paris", "Paris"], streamed) and unstreamed
