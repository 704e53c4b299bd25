"""CPU topology and allocation, without I/O. The agent decides with it; the scheduler predicts."""
