"""Grades the audio of EchoMind conversation replies with VES, DNSMOS and EmoAlign."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from duplex_sim.audio import Audio
from duplex_sim.errors import InputError
from scoring.dataset import Dataset, Findings, get_stem, is_audio, locate
from scoring.neural import NeuralMetric, NeuralScorer
from scoring.samples import Track, read_track
from scoring.suites.echomind.loader import PROMPT_DIRECTORY
from scoring.suites.echomind.options import EchoMindOptions
from scoring.suites.echomind.text_grading import GRADE_SCALE, NO_CUES_REASON, get_cue
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue
from scoring.turns.grade_table import (
    NO_SPEECH_REASON,
    GradeTable,
    build_column_table,
    grade_audio_quality,
    grade_with_judge,
    select_speech_answers,
)
from scoring.turns.marking import Marking
from scoring.turns.rubrics import Case, Rubric

RUBRIC = Rubric(PROMPT_DIRECTORY / "judge-voice.md", {"ves": GRADE_SCALE})
NO_AUDIO_JUDGE_REASON = "it requires a judge that accepts audio, and --set audio_judge=true"
NO_REFERENCES_REASON = (
    "it requires the spoken reference replies: pass --set reference_speech=DIRECTORY"
)


def replace_text_with_transcripts(
    answers: Sequence[Answer], marking: Marking[EchoMindOptions]
) -> list[Answer]:
    """Replace the text of each spoken reply with its ASR transcript, if there is a transcriber."""
    speech_answers = {
        answer.dialogue.id: answer for answer in answers if answer.dialogue.turns[0].wants_audio
    }
    if not (marking.transcriber and speech_answers):
        return list(answers)
    marking.notes.append(
        "Conversation is graded on transcripts of the reply audio, not on the reply text."
    )
    transcripts = marking.transcribe(
        [answer for answer in speech_answers.values() if answer.has_audio()]
    )
    for sample_id, answer in speech_answers.items():
        text_update = {"text": transcripts.get(sample_id, "").strip()}
        exchanges = tuple(
            exchange.model_copy(update=text_update) for exchange in answer.log.exchanges
        )
        speech_answers[sample_id] = replace(
            answer, log=answer.log.model_copy(update={"exchanges": exchanges})
        )
    return [speech_answers.get(answer.dialogue.id, answer) for answer in answers]


def grade_speech(
    answers: Sequence[Answer], marking: Marking[EchoMindOptions], neural: NeuralScorer
) -> Iterator[GradeTable]:
    """Yield the DNSMOS, EmoAlign and VES grade tables for the replies that must have speech."""
    if not (speech_answers := select_speech_answers(answers, marking)):
        marking.skip(["ves", "dnsmos", "emoalign"], NO_SPEECH_REASON)
        return
    yield grade_audio_quality(speech_answers, neural)
    yield _grade_emoalign(speech_answers, marking, neural)
    yield _grade_ves([answer for answer in speech_answers if get_cue(answer)], marking)


def _grade_ves(answers: Sequence[Answer], marking: Marking[EchoMindOptions]) -> GradeTable:
    """Return the audio judge's vocal empathy score (VES) for each answer."""
    if not (marking.judge and marking.options.audio_judge):
        marking.skip(["ves"], NO_AUDIO_JUDGE_REASON)
        return {}
    if not answers:
        marking.skip(["ves"], NO_CUES_REASON)

    def build_case(answer: Answer) -> Case:
        return Case({"cue": get_cue(answer)}, [answer.audio()])

    # The keys are renamed because the row also holds the text judge's reason and judgement.
    new_keys = {"judge_reason": "ves_reason", "judgement": "ves_judgement"}
    return {
        sample_id: {new_keys.get(name, name): value for name, value in row.items()}
        for sample_id, row in grade_with_judge(
            marking, RUBRIC, answers, build_case, Answer.has_audio
        ).items()
    }


class ReferenceSpeechIndex:
    """An index of the spoken reference replies.

    A reference is matched by the file name that the dataset gives for it, or else by the file name
    of the user's clip.
    """

    def __init__(self, reference_path: str, dialogues: Sequence[Dialogue]) -> None:
        self._files = Dataset(Path(reference_path))
        names_by_stem = defaultdict(list)
        for name in filter(is_audio, self._files.names):
            # `reference_path` may be the whole dataset. The users' clips in `audio/` are skipped,
            # so that a clip is not matched as its own reference reply.
            if "audio" not in name.split("/")[:-1] or "audio_response" in name:
                names_by_stem[_get_lowercase_stem(name)].append(name)
        self.names: dict[str, str] = {}
        """The file name of each reference reply, keyed by dialogue id."""
        for dialogue in dialogues:
            expected_path = str(dialogue.gold.get("reference_audio") or dialogue.tracks[0].audio)
            if dialogue.turns[0].wants_audio and (
                candidates := names_by_stem.get(_get_lowercase_stem(expected_path))
            ):
                self.names[dialogue.id] = _select_best_candidate(
                    candidates, expected_path, str(dialogue.gold["version"])
                )
        if not self.names and any(dialogue.turns[0].wants_audio for dialogue in dialogues):
            raise InputError(
                f"reference_speech={reference_path} contains no reference reply for any clip. "
                "Give each file the name of the clip that it answers, or select the field with "
                "its name with --set fields.reference_audio=NAME."
            )

    def iter_clips(self) -> Iterator[Audio]:
        """Yield the audio of each reference reply, in the order of `names`."""
        findings = Findings()
        for name in self.names.values():
            with findings.about(name):
                audio = read_track(self._files, Track(audio=name))[1]
            findings.raise_problems(self._files.path)
            yield audio


def _select_best_candidate(candidates: Sequence[str], expected_path: str, version: str) -> str:
    """Return the candidate that best matches `version` and the directory of `expected_path`.

    Files of different cues or dataset versions can have the same name.
    """
    expected_directory = locate("", expected_path).split("/")[-2:-1]
    return max(
        candidates, key=lambda name: (version in name, name.split("/")[-2:-1] == expected_directory)
    )


def _get_lowercase_stem(path: str) -> str:
    return get_stem(locate("", path)).lower()


def _grade_emoalign(
    answers: Sequence[Answer], marking: Marking[EchoMindOptions], neural: NeuralScorer
) -> GradeTable:
    """Return the similarity between the emotions of each reply and of its reference reply."""
    if neural.get_disabled_reason(NeuralMetric.EMOTION):
        return {}
    if not (reference_path := marking.options.reference_speech):
        marking.skip(["emoalign"], NO_REFERENCES_REASON)
        return {}
    references = ReferenceSpeechIndex(reference_path, [answer.dialogue for answer in answers])
    answers = [answer for answer in answers if answer.dialogue.id in references.names]
    reference_emotions = neural.classify_emotions(references.iter_clips(), len(answers))
    reply_emotions = neural.classify_emotions((answer.audio() for answer in answers), len(answers))
    scores = (
        compute_emotion_alignment(reference, reply or {}) if reference else None
        for reference, reply in zip(reference_emotions, reply_emotions, strict=True)
    )
    return build_column_table(answers, "emoalign", scores)


def compute_emotion_alignment(reference: Mapping[str, float], reply: Mapping[str, float]) -> float:
    """Return the cosine similarity of two emotion distributions, scaled from 0 to 100."""
    norm_product = math.hypot(*reference.values()) * math.hypot(*reply.values())
    dot_product = sum(
        probability * reply.get(label, 0.0) for label, probability in reference.items()
    )
    return min(100.0, 100 * dot_product / norm_product) if norm_product else 0.0
