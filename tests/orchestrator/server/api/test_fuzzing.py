"""Fuzz tests that send valid and invalid requests generated from the OpenAPI schema.

The requests refer both to existing and to nonexistent resources.
"""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images import reference
from orchestrator.paths import DEMO_SET
from orchestrator.server.store import dataset_fingerprint
from scoring.dataset import Dataset
from tests.support.server.harness import IMAGE_REFERENCE, parametrize_databases

MAX_EXAMPLES = 5
"""The number of examples for each operation, role and database. Raise it after changing a route."""


@pytest.fixture(autouse=True)
def _isolated_from_files_and_registries(monkeypatch):
    """Prevent generated input from opening a path or contacting a registry.

    No judge is called either, because no worker runs.
    """

    def open_demo_dataset_only(path):
        if path != DEMO_SET:
            raise InputError(f"The dataset {path} does not exist.")
        return Dataset(path)

    def raise_engine_unavailable(*_):
        raise PlatformError("The Docker engine is unavailable.")

    monkeypatch.setattr(dataset_fingerprint, "Dataset", open_demo_dataset_only)
    monkeypatch.setattr(reference, "open_engine", raise_engine_unavailable)


@parametrize_databases
@pytest.mark.parametrize("caller_name", ["organiser", "Red"])
def test_no_generated_request_causes_a_server_error(harness, caller_name):
    harness.open_round()
    harness.open_round("final", entries_from="dev")
    upload_id = harness.begin_upload(caller_name, b"abc")["id"]
    existing_values = {
        "round_id": ["dev", "final"],
        "submission_id": [
            harness.create_scored_submission("Red", 50),
            harness.submit_reference("Red"),
            harness.create_scored_submission("Blue", None),
        ],
        "upload_id": [upload_id],
        "number": [0],
        "team_id": [1, 2],
        "user_id": [harness.call_api("Blue", "GET", "/me")["id"]],
        "token_id": [harness.call_api(caller_name, "POST", "/tokens", {"label": "spare"})["id"]],
        "reference": [IMAGE_REFERENCE],
        "sort": ["final", "pause"],
    }
    # The first token is left out of the examples, so that the caller stays logged in.
    login_token_id = harness.call_api(caller_name, "GET", "/tokens")[0]["id"]
    auth_headers = {"Authorization": f"Bearer {harness.get_token(caller_name)}"}
    statuses = set()

    @settings(
        max_examples=MAX_EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(data=st.data())
    def send_generated_request(cases, data):
        case = data.draw(cases)
        for parameters in (case.path_parameters, case.query, case.body):
            for name in (
                sorted(existing_values.keys() & parameters) if isinstance(parameters, dict) else ()
            ):
                parameters[name] = data.draw(
                    st.sampled_from([*existing_values[name], parameters[name]])
                )
        if str((case.path_parameters or {}).get("token_id")) != str(login_token_id):
            response = case.call(headers=auth_headers)
            assert response.status_code < 500, response.text
            statuses.add(response.status_code)

    for operation in schemathesis.openapi.from_asgi(
        "/openapi.json", harness.app
    ).get_all_operations():
        send_generated_request(
            st.one_of([operation.ok().as_strategy(mode) for mode in GenerationMode])
        )
    assert {200, 201, 404, 422} <= statuses
    harness.call_api(caller_name, "GET", "/me")
