"""The throughput that some flags gain. Runs alternate between a server without them and one with.

python ops/benchmarks/flags.py MODEL "BENCH FLAGS" SERVE_FLAGS...
"""

import sys
from statistics import median

from serving import serving, tokens_per_second

REPETITIONS = 7


def main(model: str, workload: str, *flags: str) -> None:
    common = model, "--max-total-tokens", "16384"
    baseline = []
    with_flags = []
    with serving(*common) as (baseline_url, _), serving(*common, *flags) as (flags_url, _):
        for _ in range(REPETITIONS):
            baseline.append(tokens_per_second(baseline_url, workload))
            with_flags.append(tokens_per_second(flags_url, workload))
    gains = sorted(after / before for before, after in zip(baseline, with_flags, strict=True))
    print(
        f"{median(baseline):.1f} and {median(with_flags):.1f} tokens/s: "
        f"{median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
