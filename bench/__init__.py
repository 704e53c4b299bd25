"""Benchmarks. `make bench-NAME` runs one."""
