"""Loads the baseline's models and serves both modes: `python -m duplex_sim.agents.baseline`."""

import asyncio
import logging
import os
import sys
from functools import partial
from importlib.util import find_spec

from duplex_sim.agents.baseline.asr import StreamingVad, WhisperAsr
from duplex_sim.agents.baseline.conversation import Conversation, logger
from duplex_sim.agents.baseline.llm import LocalLanguageModel, RemoteLanguageModel
from duplex_sim.agents.baseline.models import TTS_SAMPLE_RATE_HZ, CascadeModels, configure_torch
from duplex_sim.agents.baseline.tts import PiperTts
from duplex_sim.agents.baseline.weights import ModelLocations, resolve_models_from_arguments
from duplex_sim.audio import SAMPLE_RATE_HZ, resample
from duplex_sim.sdk import run


async def load_models(weights: ModelLocations) -> CascadeModels:
    """Load the models and run each once.

    This warm-up keeps a model's slow first call out of the sessions, and detects a broken model at
    startup.
    """
    print("Loading the models on", configure_torch()[0], flush=True)
    piper = PiperTts(weights.voices)
    whisper = WhisperAsr(weights.whisper, tts_languages=piper.voices)
    greeting = resample(await piper("Hello there."), TTS_SAMPLE_RATE_HZ, SAMPLE_RATE_HZ)
    StreamingVad()(greeting)
    transcript = await whisper(greeting)
    create_endpoint = partial(
        RemoteLanguageModel, weights.llm_url, weights.llm, os.environ.get("BASELINE_API_KEY")
    )
    language_model = create_endpoint() if weights.llm_url else LocalLanguageModel(weights.llm)
    await anext(language_model([{"role": "user", "content": transcript}]), None)
    # An HTTP client's connections belong to this event loop, and the sessions run on another loop,
    # so they get a new client.
    return CascadeModels(
        StreamingVad, whisper, create_endpoint() if weights.llm_url else language_model, piper
    )


if not all(map(find_spec, ("piper", "torch", "transformers"))):
    sys.exit(
        "The baseline needs the packages piper-tts, torch and transformers. "
        'In the repository, run: pip install ".[baseline]"'
    )
# Whisper would otherwise log a warning about its own settings for every utterance.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
logging.basicConfig(format="%(asctime)s %(message)s")
logger.setLevel(logging.INFO)
models = asyncio.run(load_models(resolve_models_from_arguments()))
run(
    lambda call: Conversation(call, models).run_duplex_session(),
    TTS_SAMPLE_RATE_HZ,
    turns=lambda call: Conversation(call, models).run_turns_session(),
)
