"""Static checks of compose.yaml, the server's Dockerfile and the example challenge.

These tests do not build the image, because a build needs a registry or pre-downloaded wheels.
"""

import re

from ruamel.yaml import YAML

from orchestrator.server.model.challenge_file import parse_challenge
from orchestrator.server.model.specs import ChallengeSpec, RoundSpec
from tests.support.paths import ROOT

SERVICE = YAML(typ="safe").load(ROOT / "compose.yaml")["services"]["server"]


def test_compose_publishes_ports_on_loopback_only():
    assert [port.partition(":")[0] for port in SERVICE["ports"]] == ["127.0.0.1"]


def test_relay_socket_directory_has_the_same_path_on_the_host_and_in_the_container():
    socket_directory = SERVICE["environment"]["TMPDIR"]
    assert f"{socket_directory}:{socket_directory}" in SERVICE["volumes"]


def test_every_source_that_the_server_dockerfile_copies_is_in_the_build_context():
    included_paths = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    dockerfile = (ROOT / SERVICE["build"]["dockerfile"]).read_text()
    sources = " ".join(re.findall(r"^COPY (.+) \S+$", dockerfile, re.MULTILINE)).split()
    assert "pyproject.toml" in sources
    for source in sources:
        assert (ROOT / source).exists()
        assert source.partition("/")[0] in included_paths


def test_example_challenge_has_a_public_round_and_a_hidden_final():
    dev, final = parse_challenge((ROOT / "examples" / "challenge.yaml").read_text()).rounds
    assert (dev.visibility, final.visibility, final.entries_from) == ("public", "hidden", dev.id)
    assert final.resources.gpus == 0


def test_organiser_guide_documents_every_key_of_the_challenge_file():
    guide = (ROOT / "docs/how-to/organisers/run-a-challenge.md").read_text()
    keys = [*ChallengeSpec.model_fields]
    for name, field in RoundSpec.model_fields.items():
        nested_keys = getattr(type(field.default), "model_fields", None)
        keys += [f"{name}.{nested_key}" for nested_key in nested_keys] if nested_keys else [name]
    assert [key for key in keys if f"`{key}`" not in guide] == []
