"""Scheduler extenders: HTTP services that filter, rank, approve evictions and bind."""
