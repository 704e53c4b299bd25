"""Who waited, ran and was evicted, for people to read. Scheduling never reads it."""
