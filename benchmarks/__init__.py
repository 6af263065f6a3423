"""Performance benchmarks.

`python -m benchmarks` measures the speed goals, and `python -m benchmarks.NAME` runs one benchmark
in detail.
"""
