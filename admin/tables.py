"""Importing this registers every table."""

from admin.adapters.models import AdapterRow, AdapterVersionRow
from admin.audit.models import AuditRow
from admin.db import Table
from admin.flushes.models import FlushRow
from admin.groups.models import GroupRow
from admin.keys.models import KeyRow, RevisionRow
from admin.nodes.models import NodeRow
from admin.profiles.models import ProfileRow
from admin.usage.models import CursorRow, UsageRow
from admin.weights.models import VersionRow

METADATA = Table.metadata
BACKED_UP = (
    KeyRow,
    UsageRow,
    AuditRow,
    ProfileRow,
    FlushRow,
    AdapterRow,
    AdapterVersionRow,
    VersionRow,
)
# These describe running processes and their files, so a restore leaves them alone.
NOT_BACKED_UP = (RevisionRow, CursorRow, NodeRow, GroupRow)
