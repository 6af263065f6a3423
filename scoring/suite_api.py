"""The API for suite plug-ins, importable from one module.

A suite subclasses `TurnSuite` or `DuplexSuite`. `examples/suite` is a complete plug-in. This module
only re-exports: each name is defined and documented in the module that it is imported from.
"""

from duplex_sim.errors import InputError
from duplex_sim.span import Span
from scoring.common.enums import Rules
from scoring.common.languages import Language
from scoring.common.progress import Progress
from scoring.dataset import Dataset, Findings, locate
from scoring.duplex.features import Evidence
from scoring.duplex.rows import Row, create_ungraded_row, grade_samples
from scoring.duplex.samples import DuplexSample, ExpectedBehavior, Utterance, UtteranceRole
from scoring.duplex.suite import DuplexSuite
from scoring.figures import Chart, Figure, Series, Table
from scoring.judge import Judge, JudgeSettings, Question
from scoring.measures import Measure
from scoring.records import Fields, read_records
from scoring.results import Record, Result
from scoring.samples import BaseSample, Track
from scoring.settings import PlaybackSettings, Scoring
from scoring.statistics import Tally, Total
from scoring.suite import Assessment, CommaSeparated, Options, Outputs, Suite
from scoring.transcription import Transcriber, TranscriberSettings
from scoring.turns.answers import Answer
from scoring.turns.dialogues import Dialogue, UserTurn
from scoring.turns.marking import Marking
from scoring.turns.outputs import OutputForm, Reply
from scoring.turns.rubrics import Case, Grade, Rubric
from scoring.turns.suite import TurnSuite

__all__ = [
    "Answer",
    "Assessment",
    "BaseSample",
    "Case",
    "Chart",
    "CommaSeparated",
    "Dataset",
    "Dialogue",
    "DuplexSample",
    "DuplexSuite",
    "Evidence",
    "ExpectedBehavior",
    "Fields",
    "Figure",
    "Findings",
    "Grade",
    "InputError",
    "Judge",
    "JudgeSettings",
    "Language",
    "Marking",
    "Measure",
    "Options",
    "OutputForm",
    "Outputs",
    "PlaybackSettings",
    "Progress",
    "Question",
    "Record",
    "Reply",
    "Result",
    "Row",
    "Rubric",
    "Rules",
    "Scoring",
    "Series",
    "Span",
    "Suite",
    "Table",
    "Tally",
    "Total",
    "Track",
    "Transcriber",
    "TranscriberSettings",
    "TurnSuite",
    "UserTurn",
    "Utterance",
    "UtteranceRole",
    "create_ungraded_row",
    "grade_samples",
    "locate",
    "read_records",
]
