"""Simulated LLM serving: a model of one server, request traces, and replaying them."""
