"""Weight versions and groups."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "weight_groups",
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("node", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("master_address", sa.String(), nullable=False),
        sa.Column("master_port", sa.Integer(), nullable=False),
        sa.Column("rank_offset", sa.Integer(), nullable=False),
        sa.Column("world_size", sa.Integer(), nullable=False),
        sa.Column("backend", sa.String(), nullable=False),
        sa.Column("timeout_seconds", sa.Double(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_weight_groups")),
        sa.UniqueConstraint("node", "name", name=op.f("uq_weight_groups_node_name")),
    )
    op.create_table(
        "weight_versions",
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("origin", sa.String(), nullable=False),
        sa.Column("source", sa.String(), nullable=False),
        sa.Column("checksum", sa.String(), nullable=True),
        sa.Column("recipe", sa.JSON(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_weight_versions")),
        sa.UniqueConstraint("id", name=op.f("uq_weight_versions_id")),
    )
    with op.batch_alter_table("weight_versions", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_weight_versions_origin"), ["origin"], unique=False)
