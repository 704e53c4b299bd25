"""YuniKorn's REST API and metrics.

`records` follows the engine and remembers what it does not: histories, finished applications and
`events`. `queues`, `applications`, `nodes`, `config`, `health` and `metrics` word the present state
in YuniKorn's forms, and `routes` serves those.
"""
