"""The image of an agent that fails in a selectable way."""

from tests.support.images.builder import build_image
from tests.support.paths import AGENTS_DIRECTORY

FAULTY_AGENT = AGENTS_DIRECTORY / "faulty_agent.py"


def build_faulty_agent_image(mode):
    """Build an image that runs agents/faulty_agent.py with `mode`, and return its id."""
    dockerfile = f'ARG BASE\nFROM $BASE\nCOPY agent.py /\nCMD ["python", "/agent.py", "{mode}"]'
    return build_image(dockerfile, {"agent.py": FAULTY_AGENT.read_text()})
