"""Notices when the files that an appliance starts with come to hold other weights."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec

from appliance.config.errors import first_line
from appliance.config.private_files import write_private
from appliance.weight_sync.checksum import checksum

log = logging.getLogger(__name__)


class Sighting(msgspec.Struct, frozen=True):
    original: str  # The weights' checksum at the first start,
    current: str  # and at this one.
    stamps: list[tuple[int, int, int]]  # While these stay, no start computes it again.


def sight(record: Path, files: Iterable[Path], sums: Callable[[], Mapping[str, int]]) -> Sighting:
    """`sums` are of the tensors just loaded from `files`. Only their values count as a change."""
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
    try:
        last = msgspec.json.decode(record.read_bytes(), type=Sighting)
    except (OSError, ValueError):
        last = None
    if last and last.stamps == stamps:
        return last
    current = checksum(sums())
    found = Sighting(last.original if last else current, current, stamps)
    try:
        record.parent.mkdir(exist_ok=True)
        write_private(record, msgspec.json.encode(found).decode())
    except OSError as error:  # A full disk must not prevent a start.
        log.warning("A change to the model's files would go unnoticed: %s", first_line(error))
    return found
