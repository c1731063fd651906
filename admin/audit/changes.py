"""Words a change for the audit log."""

import json
from collections.abc import Container, Mapping
from typing import Any

_MAX_VALUE_LENGTH = 300


def describe_changes(
    before: Mapping[str, Any], after: Mapping[str, Any], secret_fields: Container[str] = ()
) -> str:
    """Each field of `after` that differs, with its old and new value. Empty if none does."""
    changes = []
    for name, new in after.items():
        if new == before[name]:
            continue
        if name in secret_fields:
            changes.append(f"{name}: {'set' if new else 'removed'}")
        else:
            changes.append(f"{name}: {_shown(before[name])} → {_shown(new)}")
    return "; ".join(changes)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"
