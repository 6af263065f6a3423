"""Tests of Moshi and Pipecat messages, and of every adapter's handling of malformed input."""

import io
import json
from contextlib import suppress

import numpy as np
import pytest
import soundfile
import sphn
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.adapters.connect import ADAPTERS
from duplex_sim.adapters.interface import CLEAR, create_text_message
from duplex_sim.adapters.moshi import MoshiAdapter
from duplex_sim.adapters.pipecat import PipecatAdapter, PipecatFrame
from duplex_sim.adapters.realtime import AUDIO_DELTA_TYPES, RealtimeAdapter
from duplex_sim.agents import answer
from duplex_sim.errors import AgentError, Fault
from tests.support.simulation import create_speech_pcm

UNTERMINATED_OGG_PAGE = b"OggS\x00\x01" + bytes(20) + 256 * b"\xff" + bytes(255 * 255)
SECOND_OF_OPUS = sphn.OpusStreamWriter(24_000).append_pcm(answer()[:24_000])
AUDIO_DELTA_TEMPLATE = '{"type": "response.audio.delta", "delta": "", "item_id": "%d"}'


def translate_agent_messages(adapter, *messages):
    return [
        translated
        for message in messages
        for translated in adapter.translate_agent_message(message, 0)
    ]


def encode_audio_frame(audio, rate=24_000, channels=1):
    fields = {"audio": audio, "sample_rate": rate, "num_channels": channels}
    return PipecatFrame(audio=fields).SerializeToString()


def test_audio_sent_to_moshi_is_ogg_opus_that_libsndfile_decodes():
    adapter, pcm = MoshiAdapter(), create_speech_pcm(2)
    sent = [
        translated.message[1:]
        for start in range(0, len(pcm), 640)
        for translated in adapter.translate_session_message(pcm[start : start + 640])
    ]
    with soundfile.SoundFile(io.BytesIO(b"".join(sent))) as file:
        assert (file.format, file.subtype, file.channels) == ("OGG", "OPUS", 1)
        assert np.abs(file.read(file.samplerate // 2)).max() > 0.1


@pytest.mark.parametrize("chunk_bytes", [13, 1_000, 100_000])
def test_moshi_stream_is_decoded_for_any_chunk_size(chunk_bytes):
    stream = SECOND_OF_OPUS
    chunks = (
        b"\x01" + stream[offset : offset + chunk_bytes]
        for offset in range(0, len(stream), chunk_bytes)
    )
    assert (
        sum(
            len(translated.message)
            for translated in translate_agent_messages(MoshiAdapter(), *chunks)
        )
        == 48_000
    )


@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=4))
def test_corrupt_ogg_stream_is_decoded_or_raises_agent_error(byte_edits):
    stream = bytearray(sphn.OpusStreamWriter(24_000).append_pcm(answer()[:9_600]))
    for index, value in byte_edits:
        stream[index] = value
    with suppress(AgentError):
        assert all(
            len(translated.message) % 2 == 0
            for translated in translate_agent_messages(MoshiAdapter(), b"\x01" + stream)
        )


PACKETS = st.builds(bytes.__add__, st.sampled_from([b"", b"OpusHead"]), st.binary(max_size=20))


@given(st.lists(PACKETS, max_size=4), st.sampled_from([1, 60]), st.integers(0, 7))
def test_arbitrary_packets_in_a_valid_ogg_page_are_decoded_or_raise_agent_error(
    packets, repeat_count, flags
):
    packets *= repeat_count
    page = b"OggS" + bytes([0, flags, *bytes(20), len(packets), *map(len, packets)])
    with suppress(AgentError):
        played = translate_agent_messages(
            MoshiAdapter(), b"\x01" + SECOND_OF_OPUS + page + b"".join(packets)
        )
        assert sum(len(translated.message) for translated in played) >= 48_000


def test_moshi_text_is_kept_and_unknown_message_types_are_ignored():
    assert translate_agent_messages(MoshiAdapter(), b"\x02 hi", b"\x04{}", b"") == [
        create_text_message(" hi")
    ]


def test_pipecat_raw_wav_and_stereo_audio_give_the_same_pcm():
    pcm, wav = np.frombuffer(create_speech_pcm(0.04, 24_000), "<i2"), io.BytesIO()
    soundfile.write(wav, pcm, 24_000, format="WAV")
    encodings = (pcm.tobytes(), 1), (wav.getvalue(), 1), (pcm.repeat(2).tobytes(), 2)
    frames = (encode_audio_frame(audio, channels=channels) for audio, channels in encodings)
    assert [
        translated.message for translated in translate_agent_messages(PipecatAdapter(), *frames)
    ] == 3 * [pcm.tobytes()]


def test_pipecat_interruption_clears_audio_and_tts_text_is_kept():
    tts_text_json = json.dumps({"label": "rtvi-ai", "type": "bot-tts-text", "data": {"text": "Hi"}})
    frames = (
        b"\x2a\x00",
        PipecatFrame(message={"data": tts_text_json}).SerializeToString(),
        b"\x1a\x00",
    )
    assert translate_agent_messages(PipecatAdapter(), *frames) == [
        CLEAR,
        create_text_message("Hi "),
    ]


@pytest.mark.parametrize(
    ("adapter", "messages", "fault"),
    [
        (MoshiAdapter, [b"\x01" + 100 * b"secret"], Fault.BAD_MESSAGE),
        (MoshiAdapter, 9 * [b"\x01" + UNTERMINATED_OGG_PAGE], Fault.BAD_MESSAGE),
        (
            RealtimeAdapter,
            [AUDIO_DELTA_TEMPLATE % number for number in range(300)],
            Fault.BAD_MESSAGE,
        ),
        (MoshiAdapter, 21 * [b"\x01" + SECOND_OF_OPUS], Fault.TOO_MUCH_AUDIO),
        (RealtimeAdapter, [json.dumps({"secret": 2**21 * "9"})], Fault.MESSAGE_TOO_LARGE),
        (
            PipecatAdapter,
            [encode_audio_frame(b"RIFF....WAVE" + bytes(2_000) + b"data")],
            Fault.BAD_MESSAGE,
        ),
        (RealtimeAdapter, [f"[{','.join(99 * [400 * '[' + 400 * ']'])}]"], Fault.MESSAGE_TOO_LARGE),
        (MoshiAdapter, [b"\x01" + bytes(2**18)], Fault.MESSAGE_TOO_LARGE),
        (MoshiAdapter, [b"\x02" + bytes(100_001)], Fault.TOO_MUCH_TEXT),
        (PipecatAdapter, [encode_audio_frame(bytes(2**21))], Fault.MESSAGE_TOO_LARGE),
        (MoshiAdapter, ["secret"], Fault.BAD_MESSAGE),
        (PipecatAdapter, ["secret"], Fault.BAD_MESSAGE),
        (PipecatAdapter, [encode_audio_frame(b"RIFF....WAVEsecret")], Fault.BAD_MESSAGE),
        (PipecatAdapter, [encode_audio_frame(b"", 24_001)], Fault.BAD_MESSAGE),
        (
            PipecatAdapter,
            [encode_audio_frame(b""), encode_audio_frame(b"", 8_000)],
            Fault.BAD_MESSAGE,
        ),
        (PipecatAdapter, [encode_audio_frame(bytes(200_000), 8_000)], Fault.MESSAGE_TOO_LARGE),
        (RealtimeAdapter, [b"secret"], Fault.BAD_MESSAGE),
        (RealtimeAdapter, ['{"type": "error", "error": {"code": "secret"}}'], Fault.BAD_MESSAGE),
        (RealtimeAdapter, ['{"type": "response.audio.delta", "delta": "?"}'], Fault.BAD_MESSAGE),
        (RealtimeAdapter, [json.dumps({"secret": 200_000 * [0]})], Fault.MESSAGE_TOO_LARGE),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_invalid_message_is_an_agent_fault_and_is_never_quoted(adapter, messages, fault):
    with pytest.raises(AgentError) as raised:
        translate_agent_messages(adapter(), *messages)
    assert raised.value.fault is fault
    assert "secret" not in str(raised.value)


EVENT_TYPES = (*AUDIO_DELTA_TYPES, "session.created", "session.updated", "response.done", "error")
FIELD_NAMES = st.sampled_from(
    ["delta", "session", "response", "item_id", "status", "error", "code"]
)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["AAAA", "cancelled", "failed", "\ud800", "é"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELD_NAMES, inner, max_size=3),
    max_leaves=4,
)
EVENTS = st.builds(
    lambda event_type, fields: json.dumps({"type": event_type, **fields}),
    st.sampled_from(EVENT_TYPES) | JSON_VALUES,
    st.dictionaries(FIELD_NAMES, JSON_VALUES, max_size=3),
)


@pytest.mark.parametrize("protocol", ADAPTERS)
@given(st.lists(EVENTS | st.binary(max_size=40), max_size=4))
def test_arbitrary_messages_raise_only_agent_error(protocol, messages):
    adapter = ADAPTERS[protocol]()
    for message in messages:
        with suppress(AgentError):
            assert all(
                isinstance(translated.message, bytes | str)
                for translated in translate_agent_messages(adapter, message)
            )
