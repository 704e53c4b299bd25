"""Alembic runs this, inside the transaction that `Database` has begun."""

from alembic import context

from moorage.history.tables import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
