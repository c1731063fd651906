"""Tenants, people, prices and costs, usage by tenant and by user, and budget alerts."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_COUNTS = (
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "aborted_requests",
    "aborted_tokens",
)
_COSTS = "cost_micros", "cost_picos"


def upgrade() -> None:
    _add_tenants()
    _add_people()
    _add_costs()
    _add_alerts()
    for name in "target_name", "tenant":
        op.add_column("audit", sa.Column(name, sa.String(), nullable=False, server_default=""))
    op.execute(
        "UPDATE audit SET target_name = (SELECT name FROM keys WHERE keys.id = audit.target) "
        "WHERE target IN (SELECT id FROM keys)"
    )
    for name in "target_name", "tenant":
        op.create_index(op.f(f"ix_audit_{name}"), "audit", [name])


def _add_tenants() -> None:
    tenants = op.create_table(
        "tenants",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("models", sa.JSON(), nullable=True),
        sa.Column("requests_per_minute", sa.BigInteger(), nullable=True),
        sa.Column("tokens_per_minute", sa.BigInteger(), nullable=True),
        sa.Column("max_concurrent", sa.BigInteger(), nullable=True),
        sa.Column("token_budget", sa.BigInteger(), nullable=True),
        sa.Column("budget_period", sa.String(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("spend_limit", sa.String(), nullable=True),
        sa.Column("weight", sa.Double(), nullable=True),
        sa.Column("alert_at", sa.JSON(), nullable=False),
        sa.Column("webhook_url", sa.String(), nullable=True),
        sa.Column("webhook_secret", sa.String(), nullable=True),
        sa.Column("lead_groups", sa.JSON(), nullable=False),
        sa.Column("member_groups", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tenants")),
        sa.UniqueConstraint("name", name=op.f("uq_tenants_name")),
        sa.UniqueConstraint("number", name=op.f("uq_tenants_number")),
    )
    op.create_index(op.f("ix_tenants_revision"), "tenants", ["revision"])
    op.create_index(op.f("ix_keys_tenant"), "keys", ["tenant"])
    # A tenant that its keys have all left is known by its usage. A private one gets no row.
    named = sa.text(
        "SELECT tenant, min(created_at) FROM ("
        "  SELECT tenant, created_at FROM keys UNION ALL"
        "  SELECT tenant, start FROM usage WHERE period = 'month'"
        ") AS known WHERE tenant <> 'anonymous' AND tenant NOT IN (SELECT id FROM keys) "
        "GROUP BY tenant ORDER BY 2, 1"
    )
    connection = op.get_bind()
    last_number = connection.scalar(sa.text("SELECT max(number) FROM keys")) or 0
    defaults: dict[str, Any] = {
        "revision": 0,
        "alert_at": [0.8, 1.0],
        "lead_groups": [],
        "member_groups": [],
    }
    rows = [
        defaults
        | {
            "id": f"tenant_{secrets.token_hex(8)}",
            "number": number,
            "name": name,
            "created_at": created_at,
        }
        for number, (name, created_at) in enumerate(connection.execute(named), last_number + 1)
    ]
    op.bulk_insert(tenants, rows)


def _add_people() -> None:
    op.create_table(
        "people",
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("issuer", sa.String(), nullable=False),
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("groups", sa.JSON(), nullable=False),
        sa.Column("memberships", sa.JSON(), nullable=False),
        sa.Column("signed_in_at", sa.Double(), nullable=False),
        sa.Column("keys_lapse_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_people")),
        sa.UniqueConstraint("id", name=op.f("uq_people_id")),
        sa.UniqueConstraint("issuer", "subject", name=op.f("uq_people_issuer_subject")),
    )
    op.add_column("keys", sa.Column("owner", sa.String(), nullable=True))
    op.add_column(
        "keys", sa.Column("is_session", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("keys", sa.Column("lapses_at", sa.Double(), nullable=True))
    op.create_index(op.f("ix_keys_owner"), "keys", ["owner"])


def _add_costs() -> None:
    op.add_column("models", sa.Column("prices", sa.JSON(), nullable=True))
    op.add_column(
        "budget_holds", sa.Column("cost", sa.String(), nullable=False, server_default="0")
    )
    for name in _COSTS:
        op.add_column("usage", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    sums = ", ".join(f"sum({name})" for name in _COUNTS)
    op.execute(
        f"INSERT INTO usage (period, start, key_id, model, tenant, {', '.join(_COUNTS)}) "
        f"SELECT period || '/tenant', start, '', model, tenant, {sums} FROM usage "
        "WHERE key_id <> '' GROUP BY period, start, model, tenant"
    )
    names = "tenant", "user", "key_id", "model"
    op.create_table(
        "usage_by_user",
        sa.Column("period", sa.String(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        *(sa.Column(name, sa.String(), nullable=False) for name in names),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in _COUNTS + _COSTS),
        sa.PrimaryKeyConstraint("period", "start", *names, name=op.f("pk_usage_by_user")),
        sqlite_with_rowid=False,
    )


def _add_alerts() -> None:
    identity = "tenant", "budget", "period", "period_start", "limit", "threshold"
    op.create_table(
        "budget_alerts",
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("tenant", sa.String(), nullable=False),
        sa.Column("budget", sa.String(), nullable=False),
        sa.Column("period", sa.String(), nullable=False),
        sa.Column("period_start", sa.BigInteger(), nullable=False),
        sa.Column("limit", sa.String(), nullable=False),
        sa.Column("used", sa.String(), nullable=False),
        sa.Column("threshold", sa.Double(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("delivery", sa.String(), nullable=False),
        sa.Column("delivery_error", sa.String(), nullable=True),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("next_attempt_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_budget_alerts")),
        sa.UniqueConstraint("id", name=op.f("uq_budget_alerts_id")),
        sa.UniqueConstraint(*identity, name="uq_budget_alerts_identity"),
    )
    op.create_index(op.f("ix_budget_alerts_next_attempt_at"), "budget_alerts", ["next_attempt_at"])
