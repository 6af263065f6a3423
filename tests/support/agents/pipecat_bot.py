"""A Pipecat pipeline with no code specific to Duplex Arena.

Usage: python pipecat_bot.py PORT ANSWER.flac

The transport, serializer, VAD and interruption handling are Pipecat's own. A recorded answer
replaces the services that would need a network.
"""

import asyncio
import sys

import soundfile
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.serializers.protobuf import ProtobufFrameSerializer
from pipecat.transports.websocket.server import (
    SingleClientWebsocketServerParams,
    SingleClientWebsocketServerTransport,
)
from pipecat.workers.runner import WorkerRunner

ANSWER_PCM, SAMPLE_RATE_HZ = soundfile.read(sys.argv[2], dtype="int16")


class RecordedAnswerProcessor(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)
        if isinstance(frame, frames.VADUserStartedSpeakingFrame):
            await self.broadcast_interruption()
        elif isinstance(frame, frames.VADUserStoppedSpeakingFrame):
            await self.push_frame(frames.TTSAudioRawFrame(ANSWER_PCM.tobytes(), SAMPLE_RATE_HZ, 1))


async def main():
    params = SingleClientWebsocketServerParams(
        audio_in_enabled=True, audio_out_enabled=True, serializer=ProtobufFrameSerializer()
    )
    transport = SingleClientWebsocketServerTransport(params, port=int(sys.argv[1]))
    vad = VADProcessor(vad_analyzer=SileroVADAnalyzer(params=VADParams(stop_secs=0.8)))
    runner = WorkerRunner()
    await runner.add_workers(
        PipelineWorker(
            Pipeline([transport.input(), vad, RecordedAnswerProcessor(), transport.output()])
        )
    )
    await runner.run()


asyncio.run(main())
