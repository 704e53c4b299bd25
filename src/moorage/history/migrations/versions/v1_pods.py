"""A row for each pod, and one for each scheduler."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "1"
down_revision = None

_TEXTS = "scheduler namespace pod job job_uid queue user requests node outcome displaced_by reason"


def upgrade() -> None:
    op.create_table(
        "moorage_pods",
        Column("uid", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in _TEXTS.split()),
        Column("priority", BigInteger, nullable=False),
        Column("created", Double, nullable=False),
        *(Column(name, Double) for name in ("time_limit", "started", "ended", "evicted")),
    )
    for name in ("job", "pod", "created", "ended"):
        op.create_index(f"moorage_pods_{name}", "moorage_pods", [name])
    op.create_table(
        "moorage_schedulers",
        Column("name", Text, primary_key=True),
        Column("seen", Double, nullable=False),
    )
