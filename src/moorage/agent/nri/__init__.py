"""Reaching containers through the runtime's Node Resource Interface."""
