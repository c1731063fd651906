"""A subprocess that compares two model configs for admin, which then needs no `transformers`.

Standard input has the arguments of `find_difference` as MessagePack, since a config may hold an
infinity. Standard output has its result as JSON.
"""

import sys
from typing import Any

import msgspec

from appliance.config.model import ModelInfo
from appliance.models.files.without_torch import hide_torch


def main() -> None:
    hide_torch()
    from appliance.models.files.spec_comparison import find_difference

    model, start_values, values = msgspec.msgpack.decode(
        sys.stdin.buffer.read(), type=tuple[ModelInfo, dict[str, Any], dict[str, Any]]
    )
    sys.stdout.buffer.write(msgspec.json.encode(find_difference(model, start_values, values)))


if __name__ == "__main__":
    main()
