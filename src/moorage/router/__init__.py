"""The program that routes LLM requests."""
