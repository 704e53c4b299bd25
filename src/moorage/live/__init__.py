"""The driver that schedules a real cluster."""
