"""What the appliances of a fleet tell one another."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "budget_holds",
        sa.Column("start_id", sa.String(), nullable=False),
        sa.Column("key_id", sa.String(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("start_id", "key_id", name=op.f("pk_budget_holds")),
    )
    op.create_table(
        "weight_choices",
        sa.Column("origin", sa.String(), nullable=False),
        sa.Column("version", sa.JSON(), nullable=False),
        sa.Column("is_new", sa.Boolean(), nullable=False),
        sa.Column("chosen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("origin", name=op.f("pk_weight_choices")),
    )
    with op.batch_alter_table("batches", schema=None) as batch_op:
        batch_op.add_column(sa.Column("model", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("runner", sa.String(), nullable=True))

    with op.batch_alter_table("key_revision", schema=None) as batch_op:
        batch_op.add_column(sa.Column("fleet_id", sa.String(), nullable=True))

    with op.batch_alter_table("keys", schema=None) as batch_op:
        batch_op.add_column(sa.Column("counted_at", sa.Double(), nullable=True))

    with op.batch_alter_table("nodes", schema=None) as batch_op:
        batch_op.add_column(sa.Column("start_id", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("in_fleet", sa.Boolean(), nullable=True))
        batch_op.add_column(sa.Column("clock_offset", sa.Double(), nullable=True))
        batch_op.add_column(sa.Column("adapters_revision", sa.Integer(), nullable=True))
        batch_op.add_column(sa.Column("adapters_error", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("adapters_held", sa.JSON(), nullable=True))
        batch_op.add_column(sa.Column("weights_origin", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("weights_id", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("weights_error", sa.String(), nullable=True))
