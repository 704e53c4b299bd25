"""Why pods wait, and what would start them, for a dump and for a running scheduler alike.

`explaining` runs it all. `obstacles` asks the engine for the cause and proposes `changes`;
`remedies` searches among those, and keeps the ones that `trying` has seen to work.
"""
