"""The real agents and SDKs, set up as the guide says, and a scripted model for them to talk to."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support.scripted import save_scripted_model
from tests.support.server import KEY, ROOT

INSTALLED = Path(sys.prefix, "agents")  # By `tests/stack/install-programs long`.
# What `note.txt` holds in each turn, and the answer of a model that was shown it.
ANSWERS = {"note-51": "It says red.", "note-62": "It says green.", "note-73": "It says blue."}
# Of the kind that Codex sends for its `apply_patch` tool.
PATCH_GRAMMAR = """
start: "*** Begin Patch" LF edit+ "*** End Patch" LF?
edit: creation | removal
    | revision
creation: "*** Add File: " path LF ("+" /(.*)/ LF)+
removal: "*** Delete File: " path LF
revision: "*** Update File: " path LF (anchor | row)+
anchor: ("@@" | "@@ " /(.+)/) LF
row: ("+" | "-" | " ") /(.*)/ LF -> changed
path: /(.+)/

%import common.LF
"""
_CALLS = {
    "Bash": {"command": "cat note.txt"},  # Claude Code's.
    "exec_command": {"cmd": "cat note.txt"},  # Codex's.
    # Codex's custom tool, for the models that it knows.
    "functions__exec": {"input": 'text(await tools.exec_command({cmd: "cat note.txt"}))'},
    "bash": {"command": "cat note.txt", "description": "Reads the note"},  # opencode's.
    "read_file": {"path": "note.txt"},
}
_TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|start|>{{ m.role }} {{ m.reasoning_content or '' }}{{ m.content or '' }}
  {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
  {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant
  {%- if enable_thinking is false %}<think></think>{% endif %}@other
  {%- set last = messages | selectattr('role', 'in', ['user', 'tool']) | list | last %}
  {%- if last.role == 'tool' %}
    {%- for note in NOTES if note in last.content %}@{{ note }}{% endfor %}
  {%- elif 'Read the note.' in last.content[-20:] %}
    {%- for tool in tools or [] if tool.function.name in CALLS %}@{{ tool.function.name }}
      {%- if enable_thinking is not false %}@think{% endif %}
    {%- endfor %}
  {%- endif %}
{%- endif %}"""


def save_agents_model(folder):
    """Saves a model that calls a tool when told to read the note, and then says what it held."""
    scripts = [["@other", "Nothing ", "to ", "do ", "here."]]
    scripts += [[f"@{note}", answer] for note, answer in ANSWERS.items()]
    for name, arguments in _CALLS.items():
        call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        scripts.append([f"@{name}", call])
        scripts.append([f"@{name}@think", f"<think>I need {name}.</think>{call}"])
    template = _TEMPLATE.replace("NOTES", str([*ANSWERS])).replace("CALLS", str([*_CALLS]))
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"head_dim": 16, "max_position_embeddings": 131_072}
    return save_scripted_model(folder, template, scripts, **shape)


def guide_blocks(heading):
    """The code blocks of a section of the guide."""
    page = (ROOT / "docs/guides/agents.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```\w+\n(.*?)^```", section, re.S | re.M)


class User:
    """Someone with a new home folder, an empty environment and the key, inside a namespace."""

    def __init__(self, namespace, home):
        self._namespace = namespace
        self._home = home
        self.project = home / "project"
        self.project.mkdir(parents=True)
        (home / "node_modules").symlink_to(INSTALLED / "node_modules")

    def run(self, *program, may_fail=False):
        """Runs a program in the project's folder. Returns its output."""
        folders = [INSTALLED / name for name in ("bin", "python/bin", "node/bin")]
        path = ":".join(map(str, [*folders, "/usr/bin", "/bin"]))
        empty = "env", "-i", f"HOME={self._home}", f"PATH={path}", f"KEY={KEY}"
        command = self._namespace.command(self.project, *empty, "timeout", "-k5", 100, *program)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert may_fail or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout
