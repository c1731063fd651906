"""Reads the entries of .env and YAML files, each with the line that it is on."""

import re
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from dotenv.parser import parse_stream

from appliance.config.errors import StartError, first_line
from appliance.config.files import read_text


class Entry(NamedTuple):
    """A name with its value, from a file or from the environment."""

    name: str
    value: Any
    origin: str  # Where the user would look for it, such as "port (a.yaml line 3)".


def read_env_file(path: Path, prefix: str) -> list[Entry]:
    """The file's variables. A broken line is an error only if it mentions `prefix`."""
    entries = []
    for binding in parse_stream(StringIO(read_text(path, "the variables file"))):
        text = binding.original.string
        blank_lines = text.removesuffix(text.lstrip()).count("\n")
        location = f"{path} line {binding.original.line + blank_lines}"
        is_broken = binding.error or (binding.key and binding.value is None)
        if is_broken and prefix in text.upper():
            raise StartError(f"{location}: write each variable as NAME=value")
        if binding.key and binding.value:
            variable = binding.key.upper().replace("-", "_")
            entries.append(Entry(variable, binding.value, f"{binding.key} ({location})"))
    return entries


def read_yaml_file(path: Path) -> list[Entry]:
    """The keys of the file's top-level mapping."""
    text = read_text(path, "the config file")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            line = root.start_mark.line + 1
            raise StartError(f"{path} line {line}: write each setting as `name: value`")
        entries = []
        for key, node in root.value:
            origin = f"{key.value} ({path} line {key.start_mark.line + 1})"
            entries.append(Entry(str(key.value), _value(node), origin))
        return entries
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # An unquoted secret that begins with * or ! is read as an alias or a tag.
        problem = re.sub(r"(alias|tag|handle) ['\"].*", r"\1", str(error.problem))
        if ":\N{NO-BREAK SPACE}" in text:
            problem += "; replace the no-break space after a colon with a plain one"
        raise StartError(f"{path} line {line} is not valid YAML: {problem}") from None
    except yaml.YAMLError as error:
        raise StartError(f"{path} is not valid YAML: {first_line(error)}") from None


def _value(node: yaml.Node) -> Any:
    """A node's value. A scalar stays text, since YAML would read 0123 as 83, and 1.10 as 1.1."""
    is_standard = node.tag.startswith("tag:yaml.org")
    if isinstance(node, yaml.ScalarNode) and is_standard and not node.tag.endswith(":null"):
        return node.value
    try:
        return yaml.SafeLoader("").construct_object(node, deep=True)
    except ValueError as error:
        raise yaml.MarkedYAMLError(problem=str(error), problem_mark=node.start_mark) from None
