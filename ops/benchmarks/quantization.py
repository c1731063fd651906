"""How far each FP8 setting moves the logprobs of this project's manual: `MODEL`."""

import json
import sys
from pathlib import Path
from statistics import fmean
from urllib.request import Request, urlopen

from serving import API_KEY, serving

PAGES, CHARACTERS = ("api", "admin", "adapters", "deployment"), 3000
SETTINGS = "--quantization fp8", "--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8_e5m2"


def logprobs(*flags: str) -> list[float]:
    docs = Path(__file__).parents[2] / "docs"
    body = {
        "text": [(docs / f"{page}.md").read_text()[:CHARACTERS] for page in PAGES],
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with (
        serving(*flags) as (url, _),
        urlopen(Request(f"{url}/generate", json.dumps(body).encode(), headers)) as response,
    ):
        scored = (reply["meta_info"]["input_token_logprobs"] for reply in json.load(response))
        return [logprob for entries in scored for logprob, *_ in entries[1:]]


def main(model: str) -> None:
    exact = logprobs(model)
    print(f"{len(exact):,} tokens, with a mean logprob of {fmean(exact):.3f}")
    for flags in SETTINGS:
        errors = [b - a for a, b in zip(exact, logprobs(model, *flags.split()), strict=True)]
        print(
            f"{flags}: {fmean(map(abs, errors)):.3f} on average, {max(map(abs, errors)):.2f} at "
            f"worst; the mean moves by {fmean(errors):+.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
