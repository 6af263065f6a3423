"""Listening tests, in which human raters rate the spoken replies of submissions.

Their ratings supply the metrics that an automatic judge cannot measure.
"""
