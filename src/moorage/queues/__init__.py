"""The queue tree, its rules and its ordering."""
