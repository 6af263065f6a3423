"""The baseline agent, a cascade of Silero VAD, Whisper, a language model and Piper.

Start reading at `turn_taking`, which decides when to speak, and continue with `conversation`, which
carries out those decisions.
"""
