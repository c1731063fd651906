"""Stored chat completions, which share the tables of stored responses."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for column in (
        sa.Column("kind", sa.String(), nullable=False, server_default="response"),
        sa.Column("created_at", sa.Double(), nullable=True),
        sa.Column("model", sa.String(), nullable=True),
        sa.Column("labels", sa.String(), nullable=True),
    ):
        op.add_column("stored_responses", column)
    op.create_index(
        op.f("ix_stored_responses_tenant_kind_created_at_id"),
        "stored_responses",
        ["tenant", "kind", "created_at", "id"],
    )
