"""Notices an active version that a start leaves behind by adding or removing a flag.

--quantization adds scales to the weights, and --language-model-only leaves out a tower's. The two
starts hold different tensors, so each has its own origin and its own history.
"""

import logging
from pathlib import Path

import msgspec

from appliance.config.errors import first_line
from appliance.config.private_files import write_private
from appliance.protocol.weights import Version

log = logging.getLogger(__name__)


def find_version_left_behind(
    folder: Path, origin: str, plain_origin: str, kind: str
) -> Version | None:
    """The other history's active version, if that is an update, and was committed last of all.

    `plain_origin` lacks the tensors of some `kind`. A start that lacks them cannot compute the
    other origin, so one that has them leaves that in a file.
    """
    origin_file = folder / f"{plain_origin}.{kind}"
    own_file = folder / f"{origin}.json"
    try:
        if origin == plain_origin:
            other_origin = origin_file.read_text().strip()
        else:
            other_origin = plain_origin
            _record(origin_file, origin)
        other_file = folder / f"{other_origin}.json"
        if own_file.exists() and own_file.stat().st_mtime_ns >= other_file.stat().st_mtime_ns:
            return None
        version = msgspec.json.decode(other_file.read_bytes(), type=Version)
    except (OSError, ValueError):  # There is no other history, or its own start will report this.
        return None
    return None if version.source == "start" else version


def _record(origin_file: Path, origin: str) -> None:
    try:
        origin_file.parent.mkdir(parents=True, exist_ok=True)
        write_private(origin_file, origin)
    except OSError as error:  # A full disk must not prevent a start.
        log.warning("A start with other flags would miss this one: %s", first_line(error))
