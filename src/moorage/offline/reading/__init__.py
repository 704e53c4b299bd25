"""Turns dumps and hand-written manifests into the objects that an API server would hold.

`files` streams manifests out of files, through `json_stream` and `yaml_stream`, so that a dump is
never in memory whole. `reader` decodes them into typed objects, which `checks` validates.
`defaults`, `admission` and `workloads` then do what the API server and its controllers would.
"""
