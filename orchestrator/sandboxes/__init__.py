"""Sandboxes that run an agent: one interface, with process, Docker, Kubernetes and URL
back ends.
"""
