"""Reads the small text and JSON files that startup needs: keys, configs and templates."""

import json
from pathlib import Path
from typing import Any

from appliance.config.errors import StartError


def read_text(path: Path, what: str) -> str:
    """Reads UTF-8 or UTF-16, with or without a BOM. `what` describes the file in an error."""
    try:
        data = path.expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StartError(f"{path} line {line} is not UTF-8: save the file as UTF-8") from None


def read_json(path: Path, what: str) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        value = json.loads(read_text(path, what))
    except ValueError as error:
        raise StartError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartError(f"{path} is not a JSON object: fetch it again")
    return value


def read_optional_json(path: Path, what: str) -> dict[str, Any]:
    """As `read_json`, but a missing file reads as an empty object."""
    return read_json(path, what) if path.exists() else {}
