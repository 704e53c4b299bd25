"""CPU topology and allocation, shared by scheduler and agent."""
