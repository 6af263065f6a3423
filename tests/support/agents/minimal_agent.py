"""An agent that starts in milliseconds, in an image that has only a minimal Python interpreter.

Usage: agent.py MODE

`polite` answers once after a silence, and stops when the user speaks. `attentive` answers after
every silence, and `deaf` never stops its answer. `import_error` and `never_listens` fail the smoke
test. The modes that start with `later_` stay silent, pass the smoke test, and fail in any longer
session.
"""

import _sha1
import _thread
import binascii
import os
import socket
import sys
import time

MODE = sys.argv[1]
MIN_SPEECH_AMPLITUDE = 500
ENDPOINT_SILENCE_FRAMES = 20
"""The number of consecutive silent frames that marks the end of the user's speech."""
FAULT_FRAME_NUMBER = 175
"""The `later_` modes fail at this frame, which is after the end of the smoke test."""
TEXT, BINARY, CLOSE = 1, 2, 8
WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"

with open("/answer.pcm", "rb") as file:  # noqa: PTH123
    ANSWER_PCM = file.read()


def perform_handshake(connection, reader):
    lines = iter(lambda: reader.readline().strip(), b"")
    headers = {name.lower(): value for name, _, value in (line.partition(b": ") for line in lines)}
    digest = _sha1.sha1(headers[b"sec-websocket-key"] + WEBSOCKET_GUID).digest()
    connection.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: %s\r\n\r\n" % binascii.b2a_base64(digest, newline=False)
    )


def encode_frame(opcode, payload):
    """Return a WebSocket frame. `payload` must have fewer than 126 or more than 65,535 bytes."""
    size = len(payload)
    length = bytes([size]) if size < 126 else b"\x7f" + size.to_bytes(8)
    return bytes([0x80 | opcode]) + length + payload


def iter_messages(reader):
    """Yield the opcode and the unmasked payload of each frame until the connection closes."""
    while len(header := reader.read(2)) == 2 and (opcode := header[0] & 0x0F) != CLOSE:
        size = header[1] & 0x7F
        if size >= 126:
            size = int.from_bytes(reader.read(2 if size == 126 else 8))
        mask = (reader.read(4) * (size // 4 + 1))[:size]
        yield opcode, (int.from_bytes(reader.read(size)) ^ int.from_bytes(mask)).to_bytes(size)


def handle_session(connection):
    with connection, connection.makefile("rb") as reader:
        perform_handshake(connection, reader)
        messages, send = iter_messages(reader), connection.sendall
        next(messages)
        send(encode_frame(TEXT, b'{"type": "session.ready", "sample_rate": 16000}'))
        print("in a session", flush=True)
        silent_frame_count, may_answer = None, not MODE.startswith("later_")
        for frame_number, pcm in enumerate(
            (pcm for opcode, pcm in messages if opcode == BINARY), 1
        ):
            if frame_number == FAULT_FRAME_NUMBER:
                trigger_fault(send)
            if max(memoryview(pcm).cast("h")) > MIN_SPEECH_AMPLITUDE:
                if (
                    silent_frame_count
                    and silent_frame_count >= ENDPOINT_SILENCE_FRAMES
                    and MODE != "deaf"
                ):
                    send(encode_frame(TEXT, b'{"type": "audio.clear"}'))
                silent_frame_count = 0
            elif silent_frame_count is not None:
                silent_frame_count += 1
                if silent_frame_count == ENDPOINT_SILENCE_FRAMES and may_answer:
                    may_answer = MODE == "attentive"
                    send(encode_frame(BINARY, ANSWER_PCM))
        send(encode_frame(CLOSE, b""))


def trigger_fault(send):
    if MODE == "later_crashes":
        os._exit(3)
    if MODE == "later_hangs":
        time.sleep(3600)
    while MODE == "later_floods":
        send(encode_frame(BINARY, ANSWER_PCM))
    if MODE == "later_eats_memory":
        print(len([b"x" * 2**20 for _ in range(1024)]))
    if MODE == "later_leaks":
        print("SECRET in the log", flush=True)
        send(encode_frame(TEXT, b'{"type": "text", "text": "SECRET in the reply"}'))
        send(encode_frame(TEXT, b'{"type": "text", "text": {"SECRET": "in an error"}}'))


if MODE == "import_error":
    sys.exit("No module named torch")
if MODE == "never_listens":
    time.sleep(3600)
with socket.create_server(("127.0.0.1", int(os.environ["ARENA_PORT"]))) as listener:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        _thread.start_new_thread(handle_session, (listener.accept()[0],))
