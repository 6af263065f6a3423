"""An agent's replies to a dialogue, and the row of `samples.jsonl` that reports them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from duplex_sim.audio import Audio
from duplex_sim.recording import Exchange, SessionLog
from duplex_sim.span import Span
from scoring.results import Record
from scoring.turns.dialogues import Dialogue

MAX_REPLY_CHARACTERS = 8_000
"""The limit on the text of one reply, about ten minutes of speech. It bounds memory use."""

MAX_REPLY_CLIP_S = 120.0
"""The limit on reply audio for judges and models, so that no agent can make a request too large."""


def truncate_middle(text: str, max_characters: int) -> str:
    """Shorten `text` to about `max_characters` by removing its middle.

    The start and the end are kept, because a reply usually states its conclusion in one of them.
    """
    half = max_characters // 2
    return text if len(text) <= max_characters else f"{text[:half]} … {text[-half:]}"


@dataclass(frozen=True)
class Answer:
    """An agent's replies to all turns of one dialogue.

    If the session failed, every turn has no text and no audio, so it is scored as silence.
    """

    dialogue: Dialogue
    log: SessionLog
    run_directory: Path

    @classmethod
    def read(cls, dialogue: Dialogue, run_directory: Path) -> Answer:
        """Load the answer to `dialogue` from its recording in `run_directory`."""
        log = dialogue.get_stored_recording(run_directory).read_log()
        exchanges = tuple(
            exchange.model_copy(
                update={"text": truncate_middle(exchange.text.strip(), MAX_REPLY_CHARACTERS)}
            )
            for exchange in log.exchanges
        )
        return cls(dialogue, log.model_copy(update={"exchanges": exchanges}), run_directory)

    def text(self, turn: int = -1) -> str:
        """Return the text of the reply to the turn at index `turn`, by default the last one."""
        return self._get_exchange(turn).text

    def has_audio(self, turn: int = -1) -> bool:
        return self._get_exchange(turn).agent is not None

    def audio(self, turn: int = -1) -> Audio:
        """Return the audio of the reply to `turn` at 16 kHz. Each call reads the recording."""
        if (span := self._get_exchange(turn).agent) is None:
            return np.zeros(0, np.float32)
        clip = Span(span.start_s, min(span.end_s, span.start_s + MAX_REPLY_CLIP_S))
        return self.dialogue.get_stored_recording(self.run_directory).read_excerpt(clip, "agent")

    def to_row(self, grade_fields: Record) -> Record:
        """Return the row of `samples.jsonl`, including the suite's `grade_fields`."""
        dialogue, log = self.dialogue, self.log
        exchanges = [*log.exchanges, *[Exchange(text="")] * len(dialogue.turns)]
        audio_path = dialogue.get_stored_recording(Path()).audio_path
        return {
            "id": dialogue.id,
            "language": dialogue.language,
            "scenario": dialogue.scenario,
            "status": log.fault.value if log.fault else "ok",
            "success": None,
            "reason": "",
            **grade_fields,
            **({"reason": log.fault_message} if log.fault else {}),
            "turns": [
                {
                    "audio": turn.track.audio if turn.track else None,
                    "text": turn.text,
                    "transcript": turn.transcript or None,
                    "label": turn.label or None,
                    "reply": exchange.text,
                    "user_s": _round_span(exchange.user),
                    "reply_s": _round_span(exchange.agent),
                }
                for turn, exchange in zip(dialogue.turns, exchanges, strict=False)
            ],
            "session_s": round(log.duration_s, 4),
            "recording": audio_path.as_posix()
            if any(exchange.agent for exchange in exchanges)
            else None,
        }

    def _get_exchange(self, turn: int) -> Exchange:
        return Exchange(text="") if self.log.fault else self.log.exchanges[turn]


def _round_span(span: Span | None) -> list[float] | None:
    return [round(edge_s, 4) for edge_s in span] if span else None
