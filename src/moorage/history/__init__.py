"""Who waited, ran and was evicted, for people to read. Scheduling never reads it.

One `PodRecord` is kept for each pod, under its UID, so writing it twice counts nothing twice. Jobs'
`stories`, `usage` and the `trace` are all worked out from those when asked for, from the `database`
or, without one, from the `recent` records that a scheduler holds.
"""
