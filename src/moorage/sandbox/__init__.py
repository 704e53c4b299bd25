"""A real local control plane with pretend nodes."""
