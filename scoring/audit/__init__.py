"""Audit of whether an audio judge uses vocal emotion.

The judge is tested on counterfactual pairs: two recordings of the same words that differ only in
the speaker's emotion.
"""
