"""What some flags gain: `MODEL "BENCH FLAGS" FLAGS...`. The two servers take turns."""

import sys
from statistics import median

from serving import serving, tokens_per_second

TURNS = 7


def main(model: str, workload: str, *flags: str) -> None:
    shared = model, "--max-total-tokens", "16384"
    with serving(*shared) as (plain, _), serving(*shared, *flags) as (changed, _):
        turns = [
            [tokens_per_second(url, workload) for url in (plain, changed)] for _ in range(TURNS)
        ]
    before, after = map(median, zip(*turns, strict=True))
    gains = sorted(b / a for a, b in turns)
    print(
        f"{before:.1f} and {after:.1f} tokens/s: "
        f"{median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
