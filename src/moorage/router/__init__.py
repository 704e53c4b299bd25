"""`moorage route`: the embedded proxy and the ext_proc server, around one `Service`."""
