"""How far each FP8 setting moves the logprobs of some pages of this project's manual.

python ops/benchmarks/quantization.py MODEL
"""

import json
import sys
from statistics import fmean
from urllib.request import Request, urlopen

from serving import API_KEY, serving
from texts import released_text

PAGES = ("api", "admin", "adapters", "deployment")
CHARACTERS = 3000  # Of each page.
SETTINGS = "--quantization fp8", "--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8_e5m2"


def logprobs(*flags: str) -> list[float]:
    """The logprob of each of the pages' tokens, on a server with these flags."""
    body = {
        "text": [released_text(f"docs/{page}.md")[:CHARACTERS] for page in PAGES],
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
        quantized = logprobs(model, *flags.split())
        errors = [after - before for before, after in zip(exact, quantized, strict=True)]
        print(
            f"{flags}: {fmean(map(abs, errors)):.3f} on average, {max(map(abs, errors)):.2f} at "
            f"worst; the mean moves by {fmean(errors):+.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
