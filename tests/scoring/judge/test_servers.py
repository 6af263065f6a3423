"""Tests of how the judge handles servers that deviate from OpenAI's chat API."""

import json
import re
from pathlib import Path

import pydantic
import pytest

from scoring.judge import Judge, JudgeError, JudgeSettings, Question
from tests.support.endpoints import (
    FakeClock,
    FakeResponse,
    create_chat_response,
    create_json_response,
    create_sequence_handler,
    serve_fake_endpoint,
)

VALID_RESPONSE = create_chat_response({"n": 1})


class Number(pydantic.BaseModel):
    n: int


@pytest.fixture
def question_runner(tmp_path):
    """Return a function that asks one question per text, of a server that runs `handler`.

    The function returns the replies, or the `JudgeError` message, and the recorded requests. An
    audit counts a reply of None against the judge.
    """

    def ask_questions(handler, *texts):
        with serve_fake_endpoint(handler) as server:
            settings = JudgeSettings(url=server.url, model="a-model", concurrency=1)
            judge = Judge(settings, tmp_path, FakeClock().create_retry_policy())
            questions = [Question("Count.", {"speech": text}) for text in texts]
            try:
                return [
                    reply for _, reply in judge.ask_all_allowing_invalid(questions, Number)
                ], server.requests
            except JudgeError as error:
                return str(error), server.requests

    return ask_questions


def test_a_multipart_reply_is_parsed_without_its_reasoning(question_runner):
    reasoning = {"type": "thinking", "thinking": [{"type": "text", "text": '{"n": 2}'}]}
    parts = create_chat_response([reasoning, {"type": "text", "text": '{"n": 1}'}])
    assert question_runner(create_sequence_handler(parts), "a")[0] == [Number(n=1)]


@pytest.mark.parametrize(
    "filtered",
    [
        create_json_response(
            {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}
        ),
        create_chat_response({"n": 1}, finish_reason="content_filter"),
        create_json_response({"error": {"code": "content_filter"}}, 400),
    ],
)
def test_a_filtered_question_gets_no_verdict_and_the_error_names_its_record(
    question_runner, filtered
):
    error, requests = question_runner(
        lambda request: filtered if request.data["speech"] == "b" else VALID_RESPONSE, "a", "b", "c"
    )
    assert re.search(r"(?s)1 of 3 .*content filter", error)
    assert len(requests) == 3
    record = json.loads(Path(re.search(r"See (.*json)", error)[1]).read_bytes())
    assert json.loads(record["user"]) == {"speech": "b"}
    assert "content filter" in record["refusal"]


def test_a_server_side_abort_does_not_count_as_an_invalid_reply(question_runner):
    aborted = create_chat_response('{"n', finish_reason="abort")
    assert question_runner(create_sequence_handler(aborted, aborted, aborted, VALID_RESPONSE), "a")[
        0
    ] == [Number(n=1)]


@pytest.mark.parametrize("speech", [4200 * "word ", 1400 * "今天天气不错"], ids=["en", "zh"])
def test_a_verdict_on_a_truncated_prompt_is_rejected(question_runner, speech):
    def create_handler(prompt_tokens):
        return create_sequence_handler(
            create_chat_response({"n": 1}, usage={"prompt_tokens": prompt_tokens})
        )

    assert "read only 2,050 tokens" in question_runner(create_handler(2050), speech)[0]
    for prompt_tokens in (5120, 0, 1500):
        assert question_runner(create_handler(prompt_tokens), f"{speech} {prompt_tokens}")[0] == [
            Number(n=1)
        ]


@pytest.mark.parametrize(
    "message",
    [
        b"Unsupported value: 'temperature' does not support 0 with this model.",
        b"invalid temperature: only 1 is allowed for this model",
    ],
)
def test_temperature_is_zero_except_for_a_model_that_refuses_it(question_runner, message):
    replies, requests = question_runner(
        lambda request: (
            FakeResponse(400, message) if "temperature" in request.json else VALID_RESPONSE
        ),
        "a",
        "b",
    )
    assert replies == 2 * [Number(n=1)]
    assert [request.json.get("temperature") for request in requests] == [0, None, None]
    assert requests[-1].json.keys() == {"model", "messages"}


def test_a_rejection_that_echoes_the_request_does_not_disable_temperature(question_runner):
    too_long = FakeResponse(400, b"Too long: {'temperature': 0}")
    _, requests = question_runner(
        lambda request: too_long if request.data["speech"] == "a" else VALID_RESPONSE, "a", "b"
    )
    assert requests[-1].json["temperature"] == 0
