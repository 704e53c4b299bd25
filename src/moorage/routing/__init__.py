"""Routing is the decision: which model server gets each LLM request. It has no I/O and no clock.

The program that carries the requests, and asks this package where to, is `moorage.router`.

    request -> Catalog -> FlowQueue -> RoutingPolicy ----------------> Ticket
               priority,   waits while   pre_schedule, then for each    holds its share of the
               rewrites    saturated     Profile: filter, score, pick   endpoint until it ends

A `Dispatcher` ties these together. The router drives it in real time, and
`moorage.offline.simulation.serving` on virtual time.
"""
