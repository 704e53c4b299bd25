"""The pod decision loop. It does no I/O and reads no clock."""
