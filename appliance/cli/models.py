"""`appliance models`: manages the models that are served beside the default one."""

import secrets
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from appliance.cli.admin_client import AdminClient, AdminKey, AdminUrl
from appliance.cli.connection import CommandError, DataDir
from appliance.cli.http_client import path_segment, without_none
from appliance.cli.model_output import describe_fit, print_model, print_models, progress_bar
from appliance.cli.output import AsJson, print_fields
from appliance.cli.waiting import Interrupt, poll

_ON_ITS_WAY = "downloading", "starting"
_SOURCE = "A Hub id, or a folder under an import root."
Source = Annotated[str, typer.Argument(help=_SOURCE)]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Aliases = Annotated[list[str] | None, typer.Option("--alias", help="One more name. Repeatable.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--setting", metavar="NAME=VALUE", help="As context_length=4096. Repeatable."),
]
Pinned = Annotated[bool | None, typer.Option("--pinned/--unpinned", help="Never let it sleep.")]
Nodes = Annotated[
    list[str] | None,
    typer.Option("--node", help="In a fleet, a server that is to have it. Repeatable."),
]
Wait = Annotated[bool, typer.Option(help="Wait until it has started.")]


def commands() -> typer.Typer:
    app = typer.Typer(help="Manage the served models.", no_args_is_help=True)
    app.command("list")(list_models)
    for command in show, check, add, change, price, delete, sleep, wake:
        app.command()(command)
    return app


def list_models(
    url: AdminUrl = None, key: AdminKey = None, data_dir: DataDir = None, as_json: AsJson = False
) -> None:
    """List the models."""
    print_models(list(AdminClient(url, key, data_dir).list_all("/models")), as_json)


def show(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Show a model. Fails if the model has failed."""
    model = AdminClient(url, key, data_dir).call("GET", _path(name))
    print_model(model, as_json)
    if model["status"] == "failed":
        raise typer.Exit(1)


def check(
    source: Source,
    revision: Revision = None,
    settings: Settings = None,
    pinned: Pinned = None,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a model fits, without downloading its weights. Fails if it does not."""
    body = without_none(
        name=f"check-{secrets.token_hex(4)}",  # A dry run too needs a name that is free.
        source=_absolute_if_local(source),
        revision=revision,
        settings=_parse_settings(settings),
        pinned=pinned,
    )
    model = AdminClient(url, key, data_dir).call("POST", "/models", body, dry_run=True)
    if as_json:
        print_fields(model, as_json)
    else:
        print(describe_fit(model))


def add(
    name: str,
    source: Source,
    revision: Revision = None,
    aliases: Aliases = None,
    settings: Settings = None,
    pinned: Pinned = None,
    nodes: Nodes = None,
    wait: Wait = True,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Download a model, and start it. Ctrl-C cancels that, and leaves nothing."""
    client = AdminClient(url, key, data_dir)
    body = without_none(
        name=name,
        source=_absolute_if_local(source),
        revision=revision,
        aliases=aliases,
        settings=_parse_settings(settings),
        pinned=pinned,
        nodes=nodes,
    )
    # Until the server has answered, the name may be another model's, which must not be deleted.
    with Interrupt(f"Cancelling. If you press Ctrl-C again, {name!r} may be added.") as interrupt:
        model = client.call("POST", "/models", body, wait=False)
        if model["fit"] and not interrupt.has_come:
            print(describe_fit(model), file=sys.stderr)
        if wait:
            model = _follow(client, model, interrupt)
    if interrupt.has_come:
        client.call("DELETE", _path(name))
        print(f"Cancelled: {name!r} was not added.", file=sys.stderr)
        raise typer.Exit(Interrupt.EXIT_STATUS)
    if model["status"] == "failed":
        client.call("DELETE", _path(name))
        raise CommandError(f"{name!r} was not added: {model['error']}")
    print_model(model, as_json)


def change(
    name: str,
    source: Annotated[str | None, typer.Argument(help=_SOURCE)] = None,
    revision: Revision = None,
    aliases: Aliases = None,
    settings: Settings = None,
    pinned: Pinned = None,
    nodes: Nodes = None,
    clear: Annotated[
        list[str] | None, typer.Option(help="A setting to drop; or aliases, nodes or revision.")
    ] = None,
    wait: Wait = True,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Change a model. Its other settings and aliases stay, and it serves all the while."""
    client = AdminClient(url, key, data_dir)
    changed = _parse_settings(settings)
    old = client.call("GET", _path(name))
    body = _cleared(old, clear or [])
    body |= without_none(
        source=source and _absolute_if_local(source), revision=revision, pinned=pinned, nodes=nodes
    )
    if changed:
        body["settings"] = body.get("settings", old["settings"]) | changed
    if aliases:
        body["aliases"] = body.get("aliases", old["aliases"]) + aliases
    with Interrupt("Cancelling. If you press Ctrl-C again, the change may go on.") as interrupt:
        model = client.call("PATCH", _path(name), body, wait=False)
        is_change, is_start = model["is_changing"], model["status"] in _ON_ITS_WAY
        if wait:
            model = _follow(client, model, interrupt)
    if interrupt.has_come:
        if is_change:
            client.call("POST", f"{_path(name)}/cancel")
            print(f"Cancelled: {name!r} stays as it was.", file=sys.stderr)
        raise typer.Exit(Interrupt.EXIT_STATUS)
    if wait and is_change and model["error"]:
        raise CommandError(f"{name!r} stays as it was: {model['error']}")
    if is_start and model["status"] == "failed":  # New `nodes` may have brought it here.
        raise CommandError(f"{name!r} was changed, but cannot start: {model['error']}")
    print_model(model, as_json)


def delete(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Delete a model with its aliases and its download. Running requests finish."""
    AdminClient(url, key, data_dir).call("DELETE", _path(name))
    print_fields({"deleted": name}, as_json)


def sleep(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Free a model's device memory, until its next request."""
    print_model(AdminClient(url, key, data_dir).call("POST", f"{_path(name)}/sleep"), as_json)


def wake(
    name: str,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Wake a model, or try one that has failed again."""
    print_model(AdminClient(url, key, data_dir).call("POST", f"{_path(name)}/wake"), as_json)


def _path(name: str) -> str:
    return f"/models/{path_segment(name)}"


def _absolute_if_local(source: str) -> str:
    return str(Path(source).absolute()) if source and Path(source).exists() else source


def _parse_settings(pairs: list[str] | None) -> dict[str, str]:
    """The values stay text, which the server reads as it does a flag's."""
    settings = {}
    for pair in pairs or ():
        name, _, value = pair.partition("=")
        if not (name and value):
            raise CommandError(f"--setting takes NAME=VALUE, and {pair!r} is not that")
        settings[_setting_name(name)] = value
    return settings


def _setting_name(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def price(
    name: str,
    input_price: Annotated[str | None, typer.Option("--input", help="Of prompts.")] = None,
    cached_input: Annotated[str | None, typer.Option(help="Default: that of --input.")] = None,
    output: Annotated[str | None, typer.Option(help="Of completions.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the prices.")] = False,
    url: AdminUrl = None,
    key: AdminKey = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Set a model's prices, each for a million tokens. Earlier usage keeps its cost."""
    prices = without_none(input=input_price, cached_input=cached_input, output=output)
    if bool(prices) == clear:
        raise CommandError("give --input and --output, or else --clear")
    model = AdminClient(url, key, data_dir).call("PATCH", _path(name), {"prices": prices or None})
    print_fields({"name": model["name"], "prices": model["prices"]}, as_json)


def _cleared(model: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The change that takes these fields and settings from a model."""
    empty: dict[str, Any] = {"aliases": [], "nodes": [], "revision": None}
    body = {name: empty[name] for name in names if name in empty}
    dropped = {_setting_name(name) for name in names if name not in empty}
    if unknown := dropped - model["settings"].keys():
        choices = ", ".join([*model["settings"], *empty])
        raise CommandError(f"{model['name']!r} has no {min(unknown)!r} to clear: use {choices}")
    if dropped:
        body["settings"] = {k: v for k, v in model["settings"].items() if k not in dropped}
    return body


def _follow(client: AdminClient, accepted: dict[str, Any], interrupt: Interrupt) -> dict[str, Any]:
    """Shows a model's progress until it or its change has started or failed, or until Ctrl-C."""
    is_change = accepted["is_changing"]
    with progress_bar() as show_progress:
        for model in poll(client, _path(accepted["name"]), accepted):
            is_starting = model["status"] in _ON_ITS_WAY
            if interrupt.has_come or not (model["is_changing"] if is_change else is_starting):
                break
            show_progress(model)
    return model
