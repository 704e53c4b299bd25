"""Finding nodes for a job in the cluster as it is."""
