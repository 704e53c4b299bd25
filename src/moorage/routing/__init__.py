"""Choosing a model server for each LLM request, free of I/O and clocks.

    request -> Catalog -> FlowQueue -> Policy -----------------------> Ticket
               priority,   waits while   pre_schedule, then for each    holds its share of the
               rewrites    saturated     Profile: filter, score, pick   endpoint until it ends

A `Dispatcher` ties these together. Its drivers are the proxy and the ext_proc server in
`moorage.router`, and `replay`, which runs on virtual time.
"""
