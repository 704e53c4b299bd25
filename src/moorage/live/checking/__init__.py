"""`moorage check`: what `moorage run` would meet on a cluster. It stores nothing there."""
