"""The dashboard. `building` copies an engine's state into the `model`, which the page in `static`
draws. `routes` serves the two, and `page` joins them into one file for `plan --html`.
"""
