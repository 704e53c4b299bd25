"""The router is the program, `moorage route`: sockets, timers and files.

It holds the proxy, the ext_proc server, discovery and scraping, around one `Service`. Which server
gets a request is not decided here, but in `moorage.routing`, which does no I/O.
"""
