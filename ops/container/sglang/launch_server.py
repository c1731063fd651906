"""`python -m sglang.launch_server FLAGS` is `appliance serve FLAGS`.

As in SGLang, inference is open unless --api-key is given: such a manifest's clients send none.
Control routes need a key all the same.
"""

import os
import sys
from collections.abc import Callable

from appliance.cli.main import main
from appliance.cli.serve import run_server
from appliance.config.errors import StartError
from appliance.config.settings import Settings
from appliance.config.sources import read_settings


def serve(adjust: Callable[[Settings], Settings] = lambda settings: settings) -> None:
    """Serves with the command line's flags, after `adjust` has changed the settings."""
    flags = sys.argv[1:]
    if {"--help", "-h"} & set(flags):
        sys.argv[1:] = ["serve", "--help"]
        main()
    try:
        settings, notes = read_settings(flags, os.environ)
        has_auth_flag = {"no_auth", "open_inference"} & settings.model_fields_set
        if not (settings.api_key or has_auth_flag):
            settings = settings.model_copy(update={"open_inference": True})
        run_server(adjust(settings), notes)
    except StartError as error:
        sys.exit(f"appliance: {error}")


if __name__ == "__main__":
    serve()
