"""`appliance bench`: runs the load generator, and prints its results."""

import json
import shlex
import signal
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from appliance.bench.client import Api, BenchError, Target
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

if TYPE_CHECKING:
    from appliance.bench.run import Results

_COLUMNS = (
    ("tokens_per_s", "tokens/s"),
    ("ttft_ms", "TTFT, ms"),
    ("ttft_p95_ms", "p95 TTFT, ms"),
    ("gap_p99_ms", "p99 ITL, ms"),
    ("gap_max_ms", "max ITL, ms"),
    ("cached_percent", "cache hits, %"),
    ("client_cpu", "client CPU"),
)


def bench(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    api: Annotated[Api, typer.Option(help="The route to load.")] = Api.GENERATE,
    model: Annotated[str | None, typer.Option(help="Default: the first that is listed.")] = None,
    only: Annotated[
        str | None,
        typer.Option(
            help="Standard workloads. W9 needs a tokenizer, and W10 --api generate. "
            "Default: W1 to W5, or with --requests your own, of 128 tokens in and out."
        ),
    ] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="How many to send.")] = None,
    input_tokens: Annotated[int | None, typer.Option(min=1, help="Of each prompt.")] = None,
    output_tokens: Annotated[int | None, typer.Option(min=1, help="Of each reply.")] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="The most at once.")] = None,
    request_rate: Annotated[
        float | None, typer.Option(min=0.001, help="Arrive at random, this many each second.")
    ] = None,
    adapters: Annotated[
        int, typer.Option(min=0, help="Spread requests over this many adapters (W7).")
    ] = 0,
    adapter_name: Annotated[str, typer.Option(help="Their names; {} counts from 0.")] = "adapter{}",
    zipf: Annotated[
        float | None, typer.Option(min=0, help="Choose adapters by Zipf's law, with this exponent.")
    ] = None,
    repetitions: Annotated[int, typer.Option(min=0)] = 3,
    max_token_id: Annotated[int, typer.Option(min=2, help="Prompts use ids below it.")] = 32000,
    launch: Annotated[str | None, typer.Option(help="Start this server, and time it (W6).")] = None,
    output: Annotated[Path | None, typer.Option(help="Write every run here, as JSON.")] = None,
) -> None:
    """Measure an OpenAI-compatible or SGLang server."""
    # Imported here, so that the other commands start without aiohttp.
    import uvloop

    from appliance.bench.run import measure

    workloads = _choose_workloads(
        only,
        requests=requests,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        request_rate=request_rate,
    )
    adapter_names = tuple(adapter_name.replace("{}", str(index)) for index in range(adapters))
    workloads = {
        name: replace(workload, adapters=adapter_names, zipf=zipf)
        for name, workload in workloads.items()
    }
    headers = data_port_headers(url, api_key, data_dir)
    target = Target(
        url=base_url(url), headers=headers, api=api, model=model, max_token_id=max_token_id
    )
    for signum in signal.SIGTERM, signal.SIGHUP:  # As Ctrl-C, so that a launched server stops too.
        if signal.getsignal(signum) == signal.SIG_DFL:
            signal.signal(signum, signal.default_int_handler)
    try:
        results = uvloop.run(measure(target, workloads, repetitions, shlex.split(launch or "")))
    except BenchError as error:
        raise CommandError(str(error)) from None
    _show(results)
    if output:
        output.write_text(json.dumps(results, indent=1) + "\n")


def _choose_workloads(only: str | None, **sizes: float | None) -> dict[str, Workload]:
    """A standard workload whose sizes are changed says so in its name."""
    changes: dict[str, Any] = {field: size for field, size in sizes.items() if size is not None}
    if "requests" in changes and not only:
        default = Workload(requests=1, input_tokens=128, output_tokens=128)
        return {"custom": replace(default, **changes)}
    names = (only or "W1,W2,W3,W4,W5").upper().replace(",", " ").split()
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise CommandError(
            f"no workload is called {unknown[0]}: choose from {', '.join(WORKLOADS)}"
        )
    suffix = "".join(f" --{field.replace('_', '-')} {size}" for field, size in changes.items())
    return {name + suffix: replace(WORKLOADS[name], **changes) for name in names}


def _show(results: "Results") -> None:
    table = Table(
        "",
        *(title for _, title in _COLUMNS),
        caption="median (min to max). TTFT: time to first token. ITL: inter-token latency.",
    )
    for name, runs in results["workloads"].items():
        table.add_row(
            name,
            *(_median_and_range([run[key] for run in runs if key in run]) for key, _ in _COLUMNS),
        )
    console = Console(width=170)
    if table.rows:
        console.print(table)
    if results["start_s"] is not None:
        console.print(f"W6: first reply {results['start_s']:.1f} s after the command")
    if results["kv_pool_tokens"]:
        console.print(f"KV pool: {results['kv_pool_tokens']:,} tokens")


def _median_and_range(values: list[float]) -> str:
    if not values:
        return ""
    middle = median(values)
    if middle >= 100:
        number_format = ",.0f"
    elif middle >= 2:
        number_format = ",.1f"
    else:
        number_format = ",.2f"
    low = format(min(values), number_format)
    high = format(max(values), number_format)
    text = format(middle, number_format)
    return text if low == high else f"{text} ({low} to {high})"
