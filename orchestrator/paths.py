"""Paths of the data that is bundled with the package."""

from pathlib import Path

DEMO_SET = Path(__file__).with_name("demo_set")
