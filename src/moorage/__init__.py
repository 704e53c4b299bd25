"""Moorage: one scheduler for a shared Kubernetes cluster."""
