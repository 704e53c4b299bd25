"""The decision loop. It does no I/O and reads no clock.

Events come in through `engine`, and leave as `actions`. Everything else reads through `view`.
Start with `deciding`, which is the path of one job.
"""
