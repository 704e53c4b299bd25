"""When each waiting job will start: the real engine, played forward on a copy."""
