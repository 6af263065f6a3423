"""Paths of the repository files that tests and benchmarks use."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCKER_UP = ROOT / ".ci" / "docker-up.sh"
K8S_UP = ROOT / ".ci" / "k8s-up.sh"
AGENTS_DIRECTORY = Path(__file__).with_name("agents")
