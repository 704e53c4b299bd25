"""The real engine on virtual time, against a cluster that loses, delays and repeats things.

`python -m tests.histories FIRST LAST` runs those seeds. A seed replays its history exactly.
"""
