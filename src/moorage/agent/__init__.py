"""The node agent: gives containers their CPUs, and tells the cluster what is left."""
