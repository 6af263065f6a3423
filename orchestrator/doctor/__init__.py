"""`arena doctor`, which checks each dependency of an evaluation and explains how to fix
failures.
"""
