"""Completes the cause of a job that waits, in arrays and without a search for victims."""
