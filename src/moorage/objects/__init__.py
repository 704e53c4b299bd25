"""Typed Kubernetes objects, quantities and selectors."""
