"""Keeping room or quota for a job that waits, without evicting anyone."""
