"""Has the model call a function, and then answer with its result.

Usage: python examples/tool_calling.py "How warm is it in Oslo?"
"""

import argparse
import json
import os
from typing import Any

from openai import OpenAI

TEMPERATURES = {"Cairo": 31, "Lima": 19, "Oslo": 4}
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "get_temperature",
        "description": "Returns the current temperature in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": list(TEMPERATURES)}},
            "required": ["city"],
        },
    },
}


def get_temperature(city: str) -> str:
    return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
args = parser.parse_args()

client = OpenAI(base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
messages: list[Any] = [{"role": "user", "content": args.question}]

# "required" forces a valid call, even from a small model. With "auto", the model decides.
response = client.chat.completions.create(
    model="default",
    messages=messages,
    tools=[TOOL],
    tool_choice="required",
    parallel_tool_calls=False,
)
message = response.choices[0].message
messages.append(message)

for call in message.tool_calls or []:
    assert call.type == "function"
    arguments = json.loads(call.function.arguments)
    result = get_temperature(**arguments)
    print(f"{call.function.name}({arguments}) -> {result}")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

response = client.chat.completions.create(
    model="default", messages=messages, tools=[TOOL], tool_choice="none", max_tokens=100
)
print(response.choices[0].message.content)
