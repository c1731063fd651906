"""Notices when the files that an appliance starts with come to hold other weights."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec

from appliance.config.errors import first_line
from appliance.config.private_files import write_private
from appliance.weight_sync.checksum import model_checksum

log = logging.getLogger(__name__)


class FirstWeightsRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The checksums of the model's files. This is a stored format: the `.first` file, as JSON."""

    original: str  # The checksum at the very first start.
    current: str  # The checksum at this start.
    # Each file's size, mtime and ctime. While these stay, no start computes the checksum again.
    stamps: list[tuple[int, int, int]]


def record_first_weights(
    record_file: Path,
    model_files: Iterable[Path],
    tensor_checksums: Callable[[], Mapping[str, int]],
    matches: Callable[[str, Mapping[str, int]], bool],
) -> FirstWeightsRecord:
    """Brings the record up to date with the tensors that were just loaded from `model_files`.

    Only other values count as a change. A file that was touched or copied does not. `matches` says
    whether a stored checksum is that of these tensors.
    """
    statuses = [path.stat() for path in model_files]
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    try:
        previous = msgspec.json.decode(record_file.read_bytes(), type=FirstWeightsRecord)
    except (OSError, ValueError):
        previous = None
    if previous and previous.stamps == stamps:
        return previous

    checksums = tensor_checksums()
    known = (previous.original, previous.current) if previous else ()
    current = next((each for each in known if matches(each, checksums)), model_checksum(checksums))
    original = previous.original if previous else current
    record = FirstWeightsRecord(original=original, current=current, stamps=stamps)
    try:
        record_file.parent.mkdir(parents=True, exist_ok=True)
        write_private(record_file, msgspec.json.encode(record).decode())
    except OSError as error:  # A full disk must not prevent a start.
        log.warning("A change to the model's files would go unnoticed: %s", first_line(error))
    return record
