"""Utilities that every scoring package uses: caching, progress, threads, enums and text."""
