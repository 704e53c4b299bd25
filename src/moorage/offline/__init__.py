"""The driver that schedules a cluster held in memory."""
