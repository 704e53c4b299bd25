"""Helpers for testing a plugin."""
