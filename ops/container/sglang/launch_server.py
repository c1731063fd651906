"""`python -m sglang.launch_server FLAGS` is `appliance serve FLAGS`.

As in SGLang, the data port is open unless a key is given: such a manifest's clients send none.
"""

import os
import sys
from collections.abc import Callable

from appliance.cli.main import main
from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.config.sources import read_settings


def serve(more_flags: Callable[[Settings], list[str]] = lambda settings: []) -> None:
    flags = sys.argv[1:]
    try:
        settings, _ = read_settings(flags, os.environ)
    except StartError:
        pass  # `serve` says what is wrong.
    else:
        is_open = not settings.api_key and "no_auth" not in settings.model_fields_set
        flags += more_flags(settings) + ["--no-auth"] * is_open
    sys.argv[1:] = ["serve", *flags]
    main()


if __name__ == "__main__":
    serve()
