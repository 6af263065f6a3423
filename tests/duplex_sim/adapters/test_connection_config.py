import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.adapters.connection_config import ConnectionConfig, WireProtocol
from duplex_sim.errors import InputError


def create_labels(**values):
    return {f"duplex-arena.{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (None, ("arena", 8000, "/", None)),
        ({"maintainer": "x", "duplex-arena.owner": "y"}, ("arena", 8000, "/", None)),
        (create_labels(protocol=" Moshi ", port=""), ("moshi", 8998, "/api/chat", 1)),
        (create_labels(protocol="pipecat", path="/ws", sessions="4"), ("pipecat", 8765, "/ws", 4)),
    ],
)
def test_missing_labels_take_the_protocol_defaults(labels, expected):
    assert ConnectionConfig.from_labels(labels) == ConnectionConfig(*expected)


def test_arguments_override_labels():
    labels = create_labels(protocol="moshi", port="1")
    assert ConnectionConfig.from_labels(labels, WireProtocol.PIPECAT, 2) == ConnectionConfig(
        "pipecat", 2, "/", 1
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("port", value) for value in ("0", "65536", "80/tcp", "-1", "８０", 5000 * "9")),
        *(("path", value) for value in ("ws", "/a b", "/a\r\nHost: b", "/#", "/é", "/" * 1025)),
        *(("sessions", value) for value in ("0", "many", "1.5")),
        ("protocol", "grpc"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_error_names_the_invalid_label(name, value):
    with pytest.raises(InputError, match=f"label duplex-arena.{name} must be"):
        ConnectionConfig.from_labels(create_labels(**{name: value}))


@pytest.mark.parametrize("label", ["duplex_arena.port", "Duplex-Arena.Port", "duplex-arena.ports"])
def test_misspelled_label_is_rejected(label):
    with pytest.raises(InputError, match=r"misspelling of duplex-arena\.port\."):
        ConnectionConfig.from_labels({label: "9000"})


@given(
    st.sampled_from(WireProtocol),
    st.integers(1, 65_535),
    st.sampled_from(["/", "/ws?voice=a%20b&x=1"]),
    st.integers(1, 100),
)
def test_config_round_trips_through_labels(protocol, port, path, sessions):
    config = ConnectionConfig(protocol, port, path, sessions)
    assert ConnectionConfig.from_labels(config.to_labels()) == config


def test_concurrency_is_capped_at_the_session_limit():
    assert [
        ConnectionConfig(sessions=max_sessions).limit_concurrency(8)
        for max_sessions in (None, 3, 20)
    ] == [8, 3, 8]
