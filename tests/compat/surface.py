"""What programs may rely on, as lines of names. To add to the snapshots: `make generate`.

A line is a promise, and stays true under any addition. What an addition could break is a promise
too: `needs a b` says that nothing more than those is required, and holds for any subset of them.
"""

import dis
import inspect
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args, get_origin
from unittest.mock import MagicMock

import typer

import appliance
from admin import app as admin_app
from appliance.cli import main as cli
from appliance.config.flag_names import ALIASES, flag
from appliance.config.flag_rules import Refused
from appliance.config.settings import SECRETS, Settings
from appliance.config.sglang_flags import SGLANG_FLAGS
from appliance.config.vllm_flags import SHORT_FLAGS, VLLM_FLAGS
from appliance.frontend import app as frontend_app
from tests.compat.openapi import NEEDS, document_lines, needs

SNAPSHOTS = Path(__file__).with_name("snapshots")


def data_document():
    http = MagicMock(vertex_path="/vertex_generate", allowed_origins=[], trusted_networks=[])
    return frontend_app.create_app(MagicMock(config=SimpleNamespace(http=http))).openapi()


def admin_document():
    return admin_app.create_app(MagicMock()).openapi()


def flag_lines():
    for name, field in Settings.model_fields.items():
        yield flag(name)
        yield from (f"{flag(name)} = {choice}" for choice in _choices(field.annotation))
        if field.annotation is bool:
            yield f"{flag(name)} is a switch"
        if get_origin(field.annotation) is list:
            yield f"{flag(name)} repeats"
    yield from (f"{flag(name)}-file" for name in SECRETS)
    yield from (f"{flag(alias)} means {flag(name)}" for alias, name in ALIASES.items())
    yield from (f"{short} means {flag(name)}" for short, name in SHORT_FLAGS.items())
    others = {**SGLANG_FLAGS, **VLLM_FLAGS}
    yield from (flag(name) for name, one in others.items() if _is_ever_taken(one.rule))
    yield needs("serve", [flag(n) for n, f in Settings.model_fields.items() if f.is_required()])


def _is_ever_taken(rule):
    return not isinstance(rule, Refused) or rule.harmless


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def command_lines(command, path="appliance"):
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    required = []
    for one in command.params:
        names = [*one.opts, *one.secondary_opts]
        names = [f"<{arguments.index(one) + 1}>"] if one in arguments else names
        if one.required:
            required.append(names[0])
        variables = [one.envvar] if isinstance(one.envvar, str) else one.envvar or []
        yield from (f"{path} {name}" for name in names)
        yield from (f"{path} {names[0]} from {variable}" for variable in variables)
        yield from (f"{path} {names[0]} = {c}" for c in one.type_descriptor.choices or ())
    yield needs(path, required)
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, f"{path} {name}")


def python_lines(name, value):
    yield name
    if inspect.isclass(value):
        yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-1])
        for owner in (one for one in value.__mro__ if one.__module__ != "builtins"):
            for member, inner in vars(owner).items():
                if member[0] != "_" or (member.endswith("__") and inspect.isfunction(inner)):
                    yield from python_lines(f"{name}.{member}", inner)
            # What its constructor sets. The snapshot of a class alone would miss `url`.
            yield from (f"{name}.{one}" for one in _attributes(owner) if one[0] != "_")
    elif inspect.isfunction(value):
        parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
        is_async = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
        yield f"{name} is {'async' if is_async else 'sync'}"
        for position, one in enumerate(parameters, 1):
            stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind)
            yield f"{name}({stars or one.name})"
            if one.default is not one.empty:
                yield f"{name}({one.name}) defaults to {one.default!r}"
            if one.kind < one.VAR_POSITIONAL:
                yield f"{name}({one.name}) is at {position}"
        named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        yield needs(name, [one.name for one in named if one.default is one.empty])


def _attributes(owner):
    methods = filter(inspect.isfunction, vars(owner).values())
    steps = (step for method in methods for step in dis.get_instructions(method))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _exports():
    for name in appliance.__all__:
        yield from python_lines(name, getattr(appliance, name))


SURFACES = {
    "data-api": lambda: document_lines(data_document()),
    "admin-api": lambda: document_lines(admin_document()),
    "flags": flag_lines,
    "commands": lambda: command_lines(typer.main.get_command(cli.create_app())),
    "python": _exports,
}


def promised(name, folder=SNAPSHOTS):
    path = folder / f"{name}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


def broken(promises, lines):
    """The promises that today's lines do not keep."""
    lines = set(lines)
    needed = dict(_split(line) for line in lines if NEEDS in line)

    def requires_no_more(promise):
        subject, names = _split(promise)
        return NEEDS in promise and subject in needed and needed[subject] <= names

    return sorted(promise for promise in set(promises) - lines if not requires_no_more(promise))


def _split(line):
    subject, _, names = line.partition(NEEDS)
    return subject, set(names.split()) - {"nothing"}


def extend(name, lines, folder=SNAPSHOTS):
    """Adds lines to a snapshot, and never removes one."""
    merged = sorted(promised(name, folder) | set(lines))
    (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in merged))


if __name__ == "__main__":
    for name, describe in SURFACES.items():
        extend(name, describe())
