"""Follows the guide's lines. The arguments are the name of one of its models, and the notes."""

import sys
from pathlib import Path

from pydantic_ai import Agent


def read_file(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


async def stream(context, events):
    async for _ in events:
        pass


name, *notes = sys.argv[1:]
agent = Agent(globals()[name], tools=[read_file])
history = []
for turn, note in enumerate(notes):
    Path("note.txt").write_text(note)
    handler = stream if turn == 1 else None
    result = agent.run_sync("Read the note.", message_history=history, event_stream_handler=handler)
    history = result.all_messages()
    print(result.output)
