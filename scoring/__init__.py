"""Dataset loading, grading, statistics and reports.

A suite plug-in imports everything that it needs from `scoring.suite_api`.
"""

# Importing `duplex_sim` turns off telemetry, which must happen before ONNX Runtime loads.
import duplex_sim  # noqa: F401
