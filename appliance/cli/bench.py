import json
import shlex
import signal
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.table import Table

from appliance.bench.client import Api, BenchError, Target
from appliance.bench.run import Results, measure
from appliance.bench.workloads import WORKLOADS, Workload
from appliance.cli.connection import (
    DEFAULT_URL,
    ApiKey,
    CommandError,
    DataDir,
    Url,
    base_url,
    data_port_headers,
)

_COLUMNS = (
    ("tokens_per_s", "tokens/s"),
    ("ttft_ms", "first token, ms"),
    ("ttft_p95_ms", "its p95"),
    ("gap_p99_ms", "p99 gap, ms"),
    ("gap_max_ms", "worst gap, ms"),
    ("client_cpu", "client CPU"),
)


def bench(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    api: Annotated[Api, typer.Option(help="The route to load.")] = Api.GENERATE,
    model: Annotated[str | None, typer.Option(help="Default: the first that is listed.")] = None,
    only: Annotated[
        str, typer.Option(help="Standard workloads. W9 needs a tokenizer.")
    ] = "W1,W2,W3,W4,W5",
    requests: Annotated[int | None, typer.Option(min=1, help="Run your own workload.")] = None,
    input_tokens: Annotated[int, typer.Option(min=1, help="With --requests.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="With --requests.")] = 128,
    concurrency: Annotated[int | None, typer.Option(min=1, help="With --requests.")] = None,
    adapters: Annotated[int, typer.Option(min=0, help="Spread requests over so many (W7).")] = 0,
    adapter_name: Annotated[str, typer.Option(help="{} counts from 0.")] = "adapter{}",
    zipf: Annotated[float | None, typer.Option(min=0, help="Choose them by this law.")] = None,
    repetitions: Annotated[int, typer.Option(min=0)] = 3,
    max_token_id: Annotated[int, typer.Option(min=2, help="Prompts use ids below it.")] = 32000,
    launch: Annotated[str | None, typer.Option(help="Start this server, and time it (W6).")] = None,
    output: Annotated[Path | None, typer.Option(help="Write every run here, as JSON.")] = None,
) -> None:
    """Measure an OpenAI-compatible or SGLang server."""
    if requests:
        workloads = {"custom": Workload(requests, input_tokens, output_tokens, concurrency)}
    else:
        names = only.upper().replace(",", " ").split()
        if unknown := [name for name in names if name not in WORKLOADS]:
            raise CommandError(
                f"no workload is called {unknown[0]}: choose from {', '.join(WORKLOADS)}"
            )
        workloads = {name: WORKLOADS[name] for name in names}
    named = tuple(adapter_name.replace("{}", str(index)) for index in range(adapters))
    workloads = {name: replace(w, adapters=named, zipf=zipf) for name, w in workloads.items()}
    headers = data_port_headers(url, api_key, data_dir)
    target = Target(
        url=base_url(url), headers=headers, api=api, model=model, max_token_id=max_token_id
    )
    for ending in signal.SIGTERM, signal.SIGHUP:  # As Ctrl-C, so that a launched server stops too.
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    try:
        results = uvloop.run(measure(target, workloads, repetitions, shlex.split(launch or "")))
    except BenchError as error:
        raise CommandError(str(error)) from None
    _show(results)
    if output:
        output.write_text(json.dumps(results, indent=1) + "\n")


def _show(results: Results) -> None:
    table = Table("", *(title for _, title in _COLUMNS), caption="median (least to most)")
    for name, runs in results["workloads"].items():
        table.add_row(
            name, *(_spread([run[key] for run in runs if key in run]) for key, _ in _COLUMNS)
        )
    console = Console(width=170)
    if table.rows:
        console.print(table)
    if results["start_s"] is not None:
        console.print(f"W6: first reply {results['start_s']:.1f} s after the command")
    if results["kv_pool_tokens"]:
        console.print(f"KV pool: {results['kv_pool_tokens']:,} tokens")


def _spread(values: list[float]) -> str:
    if not values:
        return ""
    digits = 0 if median(values) >= 100 else 1 if median(values) >= 2 else 2
    middle, least, most = (f"{v:,.{digits}f}" for v in (median(values), min(values), max(values)))
    return middle if least == most else f"{middle} ({least} to {most})"
