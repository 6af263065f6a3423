"""Tests of the endpoint client's retries, timeouts, error classification and API key handling."""

import itertools
import threading
import time
import traceback
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duplex_sim.errors import InputError
from scoring.endpoint import (
    Endpoint,
    EndpointAccessError,
    EndpointError,
    OutageError,
    RequestRejectedError,
    run_in_background,
)
from scoring.endpoint.errors import ConnectionInfo, TransientError
from tests.support.endpoints import (
    DEADLOCK_TIMEOUT_S,
    DROP,
    HANG,
    FakeClock,
    FakeResponse,
    create_json_response,
    create_sequence_handler,
    reserve_closed_url,
    serve_fake_endpoint,
)

KEY_VARIABLE = "ARENA_JUDGE_API_KEY"
KEY = "sk-made-up-for-this-test"
SUCCESS_RESPONSE = create_json_response({"value": 7})


class ValueBody(pydantic.BaseModel):
    value: int


@pytest.fixture(autouse=True)
def _unset_api_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


def post_value(url, clock=None, **retry_options):
    with Endpoint(
        url, KEY_VARIABLE, (clock or FakeClock()).create_retry_policy(**retry_options)
    ) as endpoint:
        return endpoint.post("/thing", ValueBody, json={}).value


def test_a_failing_server_gets_six_attempts_with_exponential_backoff():
    clock, times_s = FakeClock(), []

    def respond_with_503(request):
        times_s.append(clock.now_s)
        return FakeResponse(503, b"model is loading")

    with (
        serve_fake_endpoint(respond_with_503) as server,
        pytest.raises(OutageError, match=r"503 \(model is loading"),
    ):
        post_value(server.url, clock)
    waits_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    assert waits_s == pytest.approx([1, 2, 4, 8, 16], rel=0.25)


@pytest.mark.parametrize("status", [409, 429, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(status, as_date):
    retry_date = format_datetime(datetime.now(UTC) + timedelta(seconds=400), usegmt=True)
    clock = FakeClock()
    rate_limited = FakeResponse(status, headers={"Retry-After": retry_date if as_date else "400"})
    with serve_fake_endpoint(create_sequence_handler(rate_limited, SUCCESS_RESPONSE)) as server:
        assert post_value(server.url, clock) == 7
    assert clock.now_s == pytest.approx(400, abs=DEADLOCK_TIMEOUT_S if as_date else 0.001)


@pytest.mark.parametrize(
    "rate_limited",
    [
        FakeResponse(429, headers={"retry-after-ms": "41500", "Retry-After": "42"}),
        create_json_response(
            [{"error": {"message": 400 * "x", "details": [{"retryDelay": "41.5s"}]}}], 429
        ),
    ],
    ids=["azure", "gemini"],
)
def test_provider_specific_retry_delays_are_honoured(rate_limited):
    clock = FakeClock()
    with serve_fake_endpoint(create_sequence_handler(rate_limited, SUCCESS_RESPONSE)) as server:
        assert post_value(server.url, clock) == 7
    assert clock.now_s == pytest.approx(41.5)


DATE_PARTS = st.sampled_from(["Thu,", "01", "Jan", "9999", "00:00:00", "GMT", "-2359", 30 * "9"])


@given(st.integers(300, 999), st.lists(DATE_PARTS).map(" ".join), st.text())
@example(503, f"01 Jan {30 * '9'} 00:00:00 GMT", "")
def test_any_error_is_one_printable_line_with_a_bounded_retry_delay(status, retry_after, body):
    headers = httpx.Headers({"Retry-After": retry_after})
    failure = ConnectionInfo("url", KEY_VARIABLE, KEY).classify_error(status, headers, body)
    assert str(failure).isprintable()
    assert not isinstance(failure, TransientError) or 0 <= failure.wait_s <= 600


def test_a_connect_timeout_gets_the_normal_number_of_attempts(monkeypatch):
    def raise_connect_timeout(*_):
        raise httpx.ConnectTimeout("timed out")

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", raise_connect_timeout)
    with reserve_closed_url() as url, pytest.raises(OutageError, match="6 attempts"):
        post_value(url)


@pytest.mark.parametrize("header", ["soon", "-5", "nan", "Thu, 01 Jan 1970 00:00:00 GMT"])
def test_an_invalid_retry_after_falls_back_to_exponential_backoff(header):
    clock = FakeClock()
    with serve_fake_endpoint(
        create_sequence_handler(
            FakeResponse(429, headers={"Retry-After": header}), SUCCESS_RESPONSE
        )
    ) as server:
        assert post_value(server.url, clock) == 7
    assert clock.now_s == pytest.approx(1, rel=0.25)


def test_a_rate_limit_pauses_concurrent_requests():
    clock, sent_at_s = FakeClock(), []
    backing_off, other_done = threading.Event(), threading.Event()
    respond = create_sequence_handler(
        FakeResponse(429, headers={"Retry-After": "60"}), SUCCESS_RESPONSE
    )

    def handle_request(request):
        sent_at_s.append(clock.now_s)
        return respond(request)

    def sleep(duration_s):
        if not backing_off.is_set():
            backing_off.set()
            other_done.wait(DEADLOCK_TIMEOUT_S)
        clock.sleep(duration_s)

    retry_policy = replace(clock.create_retry_policy(), sleep=sleep)
    with (
        serve_fake_endpoint(handle_request) as server,
        Endpoint(server.url, KEY_VARIABLE, retry_policy) as endpoint,
    ):
        rate_limited = run_in_background(lambda: endpoint.post("/limited", ValueBody, json={}))
        backing_off.wait(DEADLOCK_TIMEOUT_S)
        endpoint.post("/other", ValueBody, json={})
        other_done.set()
        rate_limited.result(DEADLOCK_TIMEOUT_S)
    assert server.requests[1].path == "/v1/other"
    assert sent_at_s[1] >= 60


def test_a_rate_limited_request_stops_after_16_attempts():
    with (
        serve_fake_endpoint(create_sequence_handler(FakeResponse(429))) as server,
        pytest.raises(OutageError, match="429"),
    ):
        post_value(server.url)
    assert len(server.requests) == 16


@pytest.mark.parametrize(
    ("response", "error", "expected_message"),
    [
        (FakeResponse(400, b"context too long"), RequestRejectedError, "context too long"),
        (FakeResponse(400, b"Content Exists Risk"), RequestRejectedError, "content filter"),
        (
            FakeResponse(429, 400 * b"x" + b"project_spend_limit_exceeded"),
            EndpointAccessError,
            "out of credit",
        ),
        (FakeResponse(401), EndpointAccessError, "ARENA_JUDGE_API_KEY is not set"),
        (FakeResponse(402), EndpointAccessError, "out of credit"),
        (FakeResponse(403), EndpointAccessError, "ARENA_JUDGE_API_KEY"),
        (FakeResponse(404, b"no such model"), EndpointAccessError, "no such model.*/v1"),
        (FakeResponse(307, headers={"Location": "/elsewhere"}), EndpointAccessError, "/v1"),
        (
            FakeResponse(429, b'{"code": "insufficient_quota"}'),
            EndpointAccessError,
            "out of credit",
        ),
        (FakeResponse(429, headers={"Retry-After": "86400"}), EndpointAccessError, "wait 86,400 s"),
    ],
)
def test_permanent_errors_are_not_retried(response, error, expected_message):
    with (
        serve_fake_endpoint(create_sequence_handler(response)) as server,
        pytest.raises(error, match=expected_message),
    ):
        post_value(server.url)
    assert len(server.requests) == 1


def generate_blank_lines():
    while True:
        time.sleep(0.001)
        yield b"\n"


@pytest.mark.parametrize(
    "handler",
    [create_sequence_handler(HANG), lambda request: FakeResponse(body=generate_blank_lines())],
)
def test_a_response_that_never_completes_times_out(handler):
    with (
        serve_fake_endpoint(handler) as server,
        pytest.raises(OutageError, match=r"2 attempts.*timed out"),
    ):
        post_value(server.url, reply_timeout_s=0.05)


def test_an_oversized_response_is_aborted():
    endless_response = FakeResponse(body=itertools.repeat(b" " * 65536))
    with (
        serve_fake_endpoint(create_sequence_handler(endless_response)) as server,
        pytest.raises(OutageError, match="bytes"),
    ):
        post_value(server.url, max_attempts=1)


def test_a_connection_error_names_the_url():
    with reserve_closed_url() as url, pytest.raises(OutageError, match=f"{url}.*connection failed"):
        post_value(url)


def test_the_api_key_is_read_only_from_the_configured_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    monkeypatch.setenv("ARENA_ASR_API_KEY", "sk-other")
    with serve_fake_endpoint(create_sequence_handler(SUCCESS_RESPONSE)) as server:
        post_value(server.url)
        monkeypatch.setenv(KEY_VARIABLE, KEY + "\n")
        post_value(server.url)
    assert [request.headers["Authorization"] for request in server.requests] == [
        None,
        f"Bearer {KEY}",
    ]


@pytest.mark.parametrize("status", [200, 400, 401, 404, 500])
@pytest.mark.parametrize("padding", [0, 285])
def test_an_api_key_in_the_response_body_is_redacted(monkeypatch, status, padding):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    echo_response = FakeResponse(status, b"x" * padding + KEY.encode() + b"\x1b[2J")
    with (
        serve_fake_endpoint(create_sequence_handler(echo_response)) as server,
        pytest.raises(EndpointError) as exception_info,
    ):
        post_value(server.url)
    printed = "".join(traceback.format_exception(exception_info.value))
    assert KEY[:10] not in printed
    assert "\x1b" not in printed


def test_an_invalid_api_key_is_rejected_without_quoting_it(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\nsecond line")
    with (
        reserve_closed_url() as url,
        pytest.raises(InputError, match=KEY_VARIABLE) as exception_info,
    ):
        post_value(url)
    assert KEY not in str(exception_info.value)


def test_closing_the_endpoint_ends_the_retries():
    def sleep(duration_s):
        endpoint.__exit__()

    with serve_fake_endpoint(create_sequence_handler(DROP)) as server:
        endpoint = Endpoint(
            server.url, KEY_VARIABLE, replace(FakeClock().create_retry_policy(), sleep=sleep)
        )
        with pytest.raises(OutageError, match="abandoned"):
            endpoint.post("/thing", ValueBody, json={})
    assert len(server.requests) == 1
