"""The loader for the directory layout of Full-Duplex-Bench."""

import posixpath
from collections.abc import Iterator
from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter

from duplex_sim.errors import InputError
from duplex_sim.span import Span
from scoring.dataset import (
    AUDIO_EXTENSIONS,
    Dataset,
    Findings,
    get_stem,
    is_audio,
    normalize_name,
    validate_value,
)
from scoring.duplex.samples import DuplexSample, Utterance, UtteranceRole
from scoring.duplex.validation import END_OF_FILE_S
from scoring.samples import Track
from scoring.suites.full_duplex_bench.tasks import TASKS, TaskKind

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Annotation(BaseModel):
    """A sample's annotation. The aliases cover the different field names of v1.0 and v1.5."""

    times: tuple[NonNegative, NonNegative] = Field(
        validation_alias=AliasChoices("timestamp", "timestamps")
    )
    request: str = Field(default="", validation_alias=AliasChoices("context", "context_text"))
    event: str = Field(default="", validation_alias=AliasChoices("interrupt", "current_turn_text"))


_ANNOTATION_ADAPTER = TypeAdapter(_Annotation)
_DISTRIBUTIONS_ADAPTER = TypeAdapter(dict[str, list[NonNegative]])
_TASK_BY_SPELLING = {normalize_name(name): name for name in TASKS}


def matches_layout(dataset: Dataset) -> bool:
    """Return whether `dataset` has an input file in the directory of a known task."""
    return any(_get_task_name(dataset, name) for name in _iter_input_names(dataset))


def find_samples(dataset: Dataset, findings: Findings) -> list[DuplexSample]:
    """Return a sample for each input file, and add missing files to `findings`."""
    distributions: dict[str, list[float]] = {}
    for name in dataset.names:
        if posixpath.basename(name).lower() == TaskKind.BACKCHANNEL.value:
            with findings.about(name):
                distributions |= validate_value(_DISTRIBUTIONS_ADAPTER, dataset.read_json(name))
    samples = []
    for name in _iter_input_names(dataset):
        with findings.about(name):
            task = _get_task_name(dataset, name)
            if task is None:
                raise InputError(f"its task directory is none of {', '.join(TASKS)}")
            directory, sample_number = (
                name[: -len(posixpath.basename(name))],
                dataset.list_parent_directories(name)[0],
            )
            clean_name = dataset.find_file(f"{directory}clean_input", *AUDIO_EXTENSIONS)
            human_distribution = (
                distributions.get(sample_number, ())
                if TASKS[task].kind is TaskKind.BACKCHANNEL
                else ()
            )
            samples.append(
                DuplexSample(
                    id=f"{task}/{sample_number}",
                    track=Track(audio=name, output=f"{directory}output"),
                    clean=Track(audio=clean_name, output=f"{directory}clean_output")
                    if clean_name
                    else None,
                    scenario=task,
                    language="en",
                    expected=TASKS[task].expected,
                    utterances=_read_utterances(dataset, directory, TASKS[task].kind),
                    human_backchannels=tuple(human_distribution),
                )
            )
    annotation_names = {kind.value for kind in TaskKind if kind is not TaskKind.BACKCHANNEL}
    for name in dataset.names:
        directory, file_name = posixpath.split(name)
        is_annotation = file_name.lower() in annotation_names and _get_task_name(dataset, name)
        if is_annotation and not dataset.find_file(
            posixpath.join(directory, "input"), *AUDIO_EXTENSIONS
        ):
            findings.problems.append(f"{name}: its audio, input.wav, is missing")
    if any(
        sample.scenario == "icc_backchannel" and not sample.human_backchannels for sample in samples
    ):
        findings.notes.append(
            f"icc_backchannel: js_distance is null where no {TaskKind.BACKCHANNEL.value} in the "
            "dataset gives the human distribution"
        )
    return samples


def _iter_input_names(dataset: Dataset) -> Iterator[str]:
    return (name for name in filter(is_audio, dataset.names) if get_stem(name).lower() == "input")


def _get_task_name(dataset: Dataset, name: str) -> str | None:
    return _TASK_BY_SPELLING.get(normalize_name(dataset.list_parent_directories(name)[1]))


def _read_utterances(dataset: Dataset, directory: str, kind: TaskKind) -> tuple[Utterance, ...]:
    if kind in (TaskKind.PAUSE, TaskKind.BACKCHANNEL):
        # In these tasks, the user's turn lasts for the whole file.
        return (Utterance.from_annotation(UtteranceRole.REQUEST, Span(0, END_OF_FILE_S)),)
    name = dataset.find_file(directory, kind.value)
    if name is None:
        raise InputError(f"its annotation, {kind.value}, is missing")
    try:
        content = dataset.read_json(name)
        record = content[0] if isinstance(content, list) and content else content
        annotation = validate_value(_ANNOTATION_ADAPTER, record)
    except InputError as error:
        raise InputError(f"in {kind.value}, {error}") from error
    request = Utterance.from_annotation(
        UtteranceRole.REQUEST, Span(0, annotation.times[0]), annotation.request
    )
    if kind is TaskKind.TURN_TAKING:
        return (request,)
    return request, Utterance.from_annotation(
        UtteranceRole.EVENT, Span(*annotation.times), annotation.event
    )
