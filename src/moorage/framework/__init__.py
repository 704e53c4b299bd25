"""Plugin contracts, the registry and profiles."""
