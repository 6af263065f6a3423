"""The code that full-duplex suites share: samples, scripts, turn analysis, rules and outputs."""
