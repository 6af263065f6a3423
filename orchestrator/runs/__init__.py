"""Runs, each of which evaluates one agent on one dataset and writes a run directory."""
