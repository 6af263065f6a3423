"""Tests of the client's retries against a busy Kubernetes API server."""

import json
from contextlib import closing, contextmanager

import pytest

from orchestrator.sandboxes.kubernetes import client as client_module
from orchestrator.sandboxes.kubernetes.client import KubernetesApi, KubernetesApiError, ResourceKind
from tests.support.endpoints import (
    DROP,
    create_json_response,
    create_sequence_handler,
    serve_fake_endpoint,
)

CREATED_RESPONSE = create_json_response({"metadata": {"uid": "1"}}, 201)


@pytest.fixture
def api_factory(tmp_path, monkeypatch):
    @contextmanager
    def serve_responses(*responses):
        with serve_fake_endpoint(create_sequence_handler(*responses)) as server:
            context = {"name": "test", "context": {"cluster": "test"}}
            cluster = {"name": "test", "cluster": {"server": server.url.removesuffix("/v1")}}
            config = {"current-context": "test", "contexts": [context], "clusters": [cluster]}
            (tmp_path / "config").write_text(json.dumps(config))
            monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
            monkeypatch.setattr(
                client_module, "RETRY_POLICY", client_module.RETRY_POLICY.new(backoff_factor=0)
            )
            with closing(KubernetesApi("teams")) as client:
                yield client, server.requests

    return serve_responses


def test_create_is_retried_while_the_server_is_busy_or_drops_the_connection(api_factory):
    busy_response = create_json_response({}, 429, {"Retry-After": "0"})
    with api_factory(busy_response, DROP, create_json_response({}, 409), CREATED_RESPONSE) as (
        client,
        requests,
    ):
        assert client.create(ResourceKind.JOBS, {"a": 1})["metadata"]["uid"] == "1"
    assert [request.json for request in requests] == [{"a": 1}] * 4


@pytest.mark.parametrize(("status", "expected_attempts"), [(403, 1), (503, 6)])
def test_persistent_error_is_raised_with_the_server_message(api_factory, status, expected_attempts):
    failing_api = api_factory(create_json_response({"message": "not now"}, status))
    with failing_api as (client, requests), pytest.raises(KubernetesApiError, match="not now"):
        client.create(ResourceKind.JOBS, {"a": 1})
    assert len(requests) == expected_attempts
