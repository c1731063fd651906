"""Follows the guide's lines. The arguments are the name of one of its models, and the notes."""

import json
import sys
from pathlib import Path

import litellm

name, *notes = sys.argv[1:]
parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
function = {"name": "read_file", "description": "Reads a file.", "parameters": parameters}
options = globals()[name] | {"tools": [{"type": "function", "function": function}]}
history = []


def complete(stream):
    reply = litellm.completion(**options, messages=history, stream=stream)
    if stream:
        reply = litellm.stream_chunk_builder([*reply])
    history.append(reply.choices[0].message)
    return history[-1]


for turn, note in enumerate(notes):
    Path("note.txt").write_text(note)
    history.append({"role": "user", "content": "Read the note."})
    (call,) = complete(stream=turn == 1).tool_calls
    text = Path(json.loads(call.function.arguments)["path"]).read_text()
    history.append({"role": "tool", "tool_call_id": call.id, "content": text})
    print(complete(stream=turn == 1).content)
