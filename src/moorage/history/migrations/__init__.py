"""Alembic's revisions of the database. Never edit one that has been released."""
