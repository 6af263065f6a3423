"""Adapters for agents that use another wire protocol.

This file imports nothing, so that importing `connection_config` stays fast.
"""
