"""The database's tables as they are today. A change needs a revision in `migrations/versions/`."""

from sqlalchemy import BigInteger, Column, Double, Index, MetaData, Table, Text

METADATA = MetaData()
VERSION_TABLE = "moorage_version"

PODS = Table(
    "moorage_pods",
    METADATA,
    Column("uid", Text, primary_key=True),
    Column("scheduler", Text, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("namespace", "pod", "job", "job_uid")),
    *(Column(name, Text, nullable=False) for name in ("queue", "user", "requests", "node")),
    *(Column(name, Text, nullable=False) for name in ("outcome", "displaced_by", "reason")),
    Column("priority", BigInteger, nullable=False),
    Column("created", Double, nullable=False),
    *(Column(name, Double) for name in ("time_limit", "started", "ended", "evicted")),
    *(Index(f"moorage_pods_{name}", name) for name in ("job", "pod", "created", "ended")),
)
"""The fields of `PodRecord`, and the name of the scheduler that wrote them."""

SCHEDULERS = Table(
    "moorage_schedulers",
    METADATA,
    Column("name", Text, primary_key=True),
    Column("seen", Double, nullable=False),
)
"""Up to when each scheduler's records are whole. Its pods that have not ended count until then."""
