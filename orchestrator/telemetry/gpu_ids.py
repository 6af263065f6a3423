"""The syntax of GPU identifiers."""

import re

GPU_ID_PATTERN = re.compile(r"[0-9]+(:[0-9]+)?|(GPU|MIG)-[A-Za-z0-9/-]+")
"""Matches the index or UUID of one device, but not "all" or a list, which NVIDIA's
runtime accepts.
"""
