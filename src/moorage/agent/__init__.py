"""The node agent, which gives containers their CPUs."""
