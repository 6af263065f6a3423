"""EchoMind's suite options and scenario names."""

from typing import Literal, get_args

from pydantic import Field

from scoring.neural import NeuralSettings
from scoring.suite import CommaSeparated, Options

type DatasetVersion = Literal["synthesis", "human"]
type EchoMindTask = Literal["transcription", "understanding", "reasoning", "conversation"]
type PromptName = Literal["no", "basic", "enhance"]
type Variant = Literal["target", "alternative", "neutral"]

VERSIONS: tuple[DatasetVersion, ...] = get_args(DatasetVersion.__value__)
TASKS: tuple[EchoMindTask, ...] = get_args(EchoMindTask.__value__)
PROMPTS: tuple[PromptName, ...] = get_args(PromptName.__value__)
VARIANTS: tuple[Variant, ...] = get_args(Variant.__value__)
QUESTION_TASKS: tuple[EchoMindTask, ...] = ("understanding", "reasoning")


class EchoMindOptions(Options, frozen=True):
    """The options of the `echomind` suite."""

    for_scoring = ("audio_judge", "reference_speech", "neural")

    versions: CommaSeparated[DatasetVersion] = ()
    """The dataset versions to run. An empty list selects all versions in the dataset."""
    tasks: CommaSeparated[EchoMindTask] = Field(TASKS, min_length=1)
    prompts: CommaSeparated[PromptName] = Field(("no",), min_length=1)
    """The prompts of the conversation task.

    The first prompt gives the primary metrics, so that the best prompt cannot be selected after the
    scores are known.
    """
    variants: CommaSeparated[Variant] = Field(VARIANTS, min_length=1)
    speech: bool = True
    """Whether the conversation task requests speech in addition to text."""
    seed: int | None = None
    """The seed that shuffles each question's options. None keeps the dataset's order."""
    fields: dict[str, str] = {}  # noqa: RUF012
    """Maps a field that the suite reads to its name in the dataset, if the two differ."""
    audio_judge: bool = False
    """Whether the judge accepts audio, which the vocal empathy score (VES) requires."""
    reference_speech: str | None = None
    """The path of the spoken reference replies, which the EmoAlign metric requires.

    It is a separate option because scoring has no access to the dataset.
    """
    neural: NeuralSettings = NeuralSettings()


def get_scenario_name(version: str, task: str, prompt: str | None = None) -> str:
    return f"{version}-{task}-{prompt}" if task == "conversation" else f"{version}-{task}"


SCENARIOS = {
    get_scenario_name(version, task, prompt): task
    for version in VERSIONS
    for task in TASKS
    for prompt in PROMPTS
}
"""The task of each scenario."""
