"""Every table, and which of them a backup holds. Importing this module registers them all."""

from admin.adapters.models import AdapterRow, AdapterVersionRow
from admin.alerts.models import AlertRow
from admin.aliases.models import AliasRow
from admin.audit.models import AuditRow
from admin.batches.models import BatchRow, LineRow
from admin.db.database import Table
from admin.files.models import FileRow
from admin.flushes.models import FlushRow
from admin.groups.models import GroupRow
from admin.keys.models import KeyRow, RevisionRow
from admin.models.models import ModelRow
from admin.nodes.models import NodeRow
from admin.people.models import PersonRow
from admin.profiles.models import ProfileRow
from admin.responses.models import ContentRow, LinkRow, ResponseRow, StorageRow
from admin.tenants.models import TenantRow
from admin.usage.models import CursorRow, HoldRow, UsageRow, UserUsageRow
from admin.weights.models import ChoiceRow, VersionRow

METADATA = Table.metadata
BACKED_UP = (
    KeyRow,
    TenantRow,
    PersonRow,
    AlertRow,
    UsageRow,
    UserUsageRow,
    AuditRow,
    ProfileRow,
    FlushRow,
    AdapterRow,
    AdapterVersionRow,
    AliasRow,
    ModelRow,
    VersionRow,
    ResponseRow,
    LinkRow,
    ContentRow,
    StorageRow,
    FileRow,
    BatchRow,
    LineRow,
)
# These describe running processes and their files, so a restore leaves them alone.
NOT_BACKED_UP = (RevisionRow, CursorRow, NodeRow, GroupRow, HoldRow, ChoiceRow)
