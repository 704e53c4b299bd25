"""Node columns, the pod index and the undo log."""
