"""Choosing the pods to evict or to wait for."""
