"""The job model, and the conventions that are read into it. No I/O, and no clock.

To add a convention, write one file in `conventions/` and list it in `conventions/__init__.py`.
"""
