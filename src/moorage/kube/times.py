"""Times as the API server wants them written."""

import time


def second_time(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_seconds))


def micro_time(unix_seconds: float) -> str:
    """For Leases and Events, which need exactly six decimals."""
    return f"{second_time(unix_seconds)[:-1]}.{int(unix_seconds % 1 * 1e6):06d}Z"
