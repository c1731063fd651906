"""`python -m sglang.launch_server FLAGS` is `appliance serve FLAGS`.

As in SGLang, the data port is open unless a key is given: such a manifest's clients send none.
"""

import os
import sys

from appliance.cli.main import main
from appliance.config.errors import StartError
from appliance.config.sources import read_settings


def _is_open(flags: list[str]) -> bool:
    try:
        settings, _ = read_settings(flags, os.environ)
    except StartError:
        return False  # `serve` says what is wrong.
    return not settings.api_key and "no_auth" not in settings.model_fields_set


if __name__ == "__main__":
    sys.argv[1:] = ["serve", *sys.argv[1:], *(["--no-auth"] if _is_open(sys.argv[1:]) else [])]
    main()
