"""Which pods form a gang, and what becomes of it from gathering to its end."""
