"""Replaying traces through the real engine and the real routing policies, on virtual time."""
