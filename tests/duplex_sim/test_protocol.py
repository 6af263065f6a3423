import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.errors import AgentError, Fault
from duplex_sim.protocol import AudioClear, ReplyText, SessionReady, parse_agent_message


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('{"type":"session.ready","sample_rate":24000,"extra":1}', SessionReady(24000)),
        ('{"type":"session.ready","sample_rate":24000.0}', SessionReady(24000)),
        ('{"type":"audio.clear"}', AudioClear()),
        ('{"type":"text","text":"你好"}', ReplyText("你好")),
        ('{"type":"text","text":"\\ud800"}', ReplyText("?")),
        ('{"type":"from.the.future"}', None),
    ],
)
def test_valid_messages_are_parsed(message, expected):
    assert parse_agent_message(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "secret",
        '["secret"]',
        "[" * 100_000,
        '{"type":"text","text":["secret"]}',
        '{"type":"session.ready"}',
        *(
            f'{{"type":"session.ready","sample_rate":{rate}}}'
            for rate in ("0", "true", "NaN", "1e999", "16000.5", '"secret"', "1000000")
        ),
    ],
    ids=lambda message: message[:50],
)
def test_invalid_message_is_a_fault_that_does_not_quote_the_agent(message):
    with pytest.raises(AgentError) as raised:
        parse_agent_message(message)
    assert raised.value.fault is Fault.BAD_MESSAGE
    assert "secret" not in str(raised.value)


@given(
    st.dictionaries(
        st.sampled_from(["type", "text", "sample_rate"]),
        st.sampled_from(["text", "session.ready"]) | st.integers() | st.floats() | st.none(),
    )
)
def test_any_json_object_is_parsed_or_raises_agent_error(fields):
    try:
        message = parse_agent_message(json.dumps(fields))
    except AgentError:
        assert fields["type"] in ("text", "session.ready")
    else:
        assert (message is None) == (fields.get("type") not in ("text", "session.ready"))
