"""Prints models, their memory and their downloads, with sizes in GiB for people."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress

from appliance.cli.output import print_fields, print_table


def print_models(models: list[dict[str, Any]], as_json: bool) -> None:
    rows = models if as_json else [_for_people(model) for model in models]
    columns = "name status kind memory pinned aliases source"
    has_errors = any(model["error"] for model in models)
    print_table(rows, f"{columns} error" if has_errors else columns, as_json)


def print_model(model: dict[str, Any], as_json: bool) -> None:
    print_fields(model if as_json else _for_people(model), as_json)


def describe_fit(model: dict[str, Any]) -> str:
    """The figures of a model that the server has found to fit."""
    fit = model["fit"]
    if fit["needed"] <= fit["beside_others"]:
        room = f"{_gib(fit['beside_others'])} can be had beside the models that are awake"
    else:
        room = (
            f"only {_gib(fit['beside_others'])} can be had beside the models that are awake. "
            f"It will take turns with them, since their sleep leaves {_gib(fit['available'])}"
        )
    size = model["download_bytes"]
    download = f"Its download is {_gib(size)}." if size else "It needs no download."
    return (
        f"It fits. It needs {_gib(fit['needed'])} of a device, with weights of "
        f"{_gib(fit['weights'])}, and {room}. {download}"
    )


@contextmanager
def progress_bar() -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that shows how far a model is. Off a terminal, it prints each tenth."""
    console = Console(stderr=True)
    last_line = None
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        download = bar.add_task("Downloading", total=1, visible=False)
        start = bar.add_task("Starting", total=None, visible=False)

        def show(model: dict[str, Any]) -> None:
            nonlocal last_line
            progress = model["progress"]
            bar.update(download, completed=progress, visible=progress is not None)
            bar.update(start, visible=progress is None)
            line = "Starting" if progress is None else f"Downloading: {int(progress * 10) * 10}%"
            if line != last_line and not console.is_terminal:
                console.print(line)
            last_line = line

        yield show


def _for_people(model: dict[str, Any]) -> dict[str, Any]:
    """A model without the fields that are empty, and with its progress in its status."""
    fields = {name: value for name, value in model.items() if value not in (None, [], {})}
    progress = fields.pop("progress", None)
    percent = "" if progress is None else f" {progress:.0%}"
    fields["status"] += f", changing{percent}" if fields.pop("is_changing") else percent
    fields["memory"] = _gib(fields.pop("memory_bytes"))
    for name, label in ("host_bytes", "host_memory"), ("download_bytes", "download"):
        if num_bytes := fields.pop(name):
            fields[label] = _gib(num_bytes)
    if fit := fields.pop("fit", None):
        fields["fit"] = {name: _gib(num_bytes) for name, num_bytes in fit.items()}
    return fields


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
