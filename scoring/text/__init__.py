"""Parsing and metrics for an agent's text replies, in English and Chinese."""
