"""The ways of getting room for a job that does not fit. `strategies` lists them in order."""
