"""The built-in placement plugins, one to a module."""
