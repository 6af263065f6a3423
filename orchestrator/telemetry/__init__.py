"""Logging configuration, Prometheus metrics of jobs, and GPU measurements."""
