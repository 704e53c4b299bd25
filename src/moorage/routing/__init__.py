"""The request pipeline and its plugins. No I/O."""
