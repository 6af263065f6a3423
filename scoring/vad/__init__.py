"""Voice activity detection (VAD) for scoring, based on Silero VAD."""
