"""Speech recognition (ASR) with word timestamps, for English and Mandarin."""

from scoring.transcription.transcriber import Transcriber, TranscriberSettings
from scoring.transcription.types import Clip, TranscriptionError, Word

__all__ = ["Clip", "Transcriber", "TranscriberSettings", "TranscriptionError", "Word"]
