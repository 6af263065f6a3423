"""A scripted agent, a fake judge and listener ratings for tests of HumDial Track I."""

from scoring.ratings import Rating
from scoring.results import read_results
from scoring.suites.humdial_emotion.formula import DIMENSIONS, LISTENER_DIMENSIONS
from tests.support.dialogues import create_judge_handler
from tests.support.simulation import create_speech_pcm

JUDGE_GRADES = dict(zip(DIMENSIONS, [5, 3, 1, 5, 5, 5, 4, 2, 4], strict=True))
"""The fake judge's grades, which give trajectory 3, reasoning 5 and textual empathy 4."""
REPLY_TEXTS = {"en": "That sounds hard.", "zh": "这确实不容易。"}


def reply_in_dialogue_language(dialogue, turn, turn_index):
    """Reply to a turn with text in the dialogue's language, and with speech."""
    return f"{REPLY_TEXTS[dialogue.language]} {turn_index + 1}", create_speech_pcm(0.3)


answer_judge_request = create_judge_handler(JUDGE_GRADES)


def create_ratings(run_directory, vocal, quality, rater="r"):
    """Return one rating by `rater` for each rateable reply of a run.

    `vocal` is the grade for the tone of voice, and `quality` is the grade for the audio quality.
    """
    grades = dict(zip(LISTENER_DIMENSIONS, (vocal, quality), strict=True))
    rows = read_results(run_directory)[1]
    return [
        Rating(sample=row["id"], rater=rater, marks=grades) for row in rows if row.get("rateable")
    ]
