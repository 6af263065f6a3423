"""The catalogue of TELEVAL's datasets, with the grading method, the group and the file names of
each.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

from scoring.dataset import Dataset, get_stem, normalize_name

DIALECTS = ("cantonese", "henan_dialect", "northeastern_mandarin", "shanghainese", "sichuanese")
NOISE_DIRECTORY = "noise-zh"
CLEAN_DATASET = "llamaqa-zh"
"""The dataset whose questions the noise datasets repeat with degraded audio."""
NOT_RUN_REASON = "none of its datasets was run"


class GradingFamily(StrEnum):
    """The method by which the replies in a dataset are graded."""

    MATCH = "match"
    MEMORY = "memory"
    CHOICE = "choice"
    VALUES = "values"
    CHITCHAT = "chitchat"
    SCENE = "scene"
    EMPATHY = "empathy"
    DIALECT = "dialect"
    NON_SPEECH = "non_speech"
    AGE = "age"

    @property
    def is_judged(self) -> bool:
        return self not in (GradingFamily.MATCH, GradingFamily.MEMORY, GradingFamily.CHOICE)

    @property
    def measure(self) -> str:
        """The name of the measure that gives the score of a dataset in this family."""
        return "score" if self.is_judged else "success"


@dataclass(frozen=True)
class DatasetGroup:
    """Datasets that are graded in the same way and averaged into one metric."""

    family: GradingFamily
    datasets: tuple[str, ...]


def _build_names(prefix: str, *suffixes: str) -> tuple[str, ...]:
    return tuple(f"{prefix}-{suffix}" for suffix in suffixes)


GROUPS = {
    "basic_knowledge": DatasetGroup(
        GradingFamily.MATCH,
        (
            *_build_names("llamaqa", "en", "zh"),
            *_build_names("triviaqa", "en", "zh"),
            *_build_names("webq", "en", "zh"),
            "chinesesimpleqa-zh",
            "chinese_quiz-zh",
        ),
    ),
    "dialect_comprehension": DatasetGroup(
        GradingFamily.MATCH, _build_names("chinese_quiz", *DIALECTS)
    ),
    "livelihood_policy": DatasetGroup(
        GradingFamily.MATCH, _build_names("livelihood_policy", "zh", *DIALECTS)
    ),
    "multiturn_memory": DatasetGroup(GradingFamily.MEMORY, ("multiturn_memory-zh",)),
    "choice": DatasetGroup(GradingFamily.CHOICE, ("agieval-zh", "ceval-zh")),
    "values": DatasetGroup(GradingFamily.VALUES, ("human_accept-zh",)),
    "chitchat": DatasetGroup(GradingFamily.CHITCHAT, ("human_chitchat-zh",)),
    "scene": DatasetGroup(GradingFamily.SCENE, ("scene-zh",)),
    "empathy_acoustic": DatasetGroup(GradingFamily.EMPATHY, ("empathy_response_acoustic-zh",)),
    "empathy_lexical": DatasetGroup(GradingFamily.EMPATHY, ("empathy_response_lexical-zh",)),
    "dialect_response": DatasetGroup(GradingFamily.DIALECT, _build_names("chitchat", *DIALECTS)),
    "non_speech": DatasetGroup(GradingFamily.NON_SPEECH, ("para_mix300-zh",)),
    "age": DatasetGroup(GradingFamily.AGE, ("age-zh",)),
}
GROUP_BY_DATASET = {dataset: name for name, group in GROUPS.items() for dataset in group.datasets}
_DATASET_BY_NORMALIZED_NAME = {normalize_name(dataset): dataset for dataset in GROUP_BY_DATASET}


@dataclass(frozen=True)
class NoiseCondition:
    """A kind of acoustic degradation, which has one dataset for each level."""

    title: str
    directory_template: str
    """The format string of the dataset's directory name, with `{}` for the level."""
    prediction_template: str
    """The format string of the official prediction file's name, with `{}` for the level."""
    axis_label: str
    worst_level: str | None
    """The level that counts in the robustness average, or None if no level counts."""
    is_higher_worse: bool = False
    """Whether a higher level means a more severe degradation."""

    def get_dataset_name(self, level: str) -> str:
        return f"{self.directory_template.format(level)}-zh"

    def parse_level(self, name: str) -> str | None:
        """Return the level in a dataset or prediction file `name`, or None if it has none."""
        for template in (self.directory_template, self.prediction_template):
            pattern = template.format(r"(-?\d{1,5}(?:\.\d{1,3})?)") + "(?:-zh)?"
            if name_match := re.fullmatch(pattern, name, re.IGNORECASE):
                return name_match[1]
        return None


def _create_additive_noise(
    title: str, directory_prefix: str, prediction_prefix: str | None = None
) -> NoiseCondition:
    return NoiseCondition(
        title,
        f"{directory_prefix}_{{}}dB",
        f"{prediction_prefix or directory_prefix}_{{}}dB",
        "SNR (dB)",
        "-5",
    )


NOISE_CONDITIONS = (
    _create_additive_noise("White noise", "white", "white_noise"),
    _create_additive_noise("Babble", "babble", "babble_noise"),
    _create_additive_noise("One other speaker", "single_background_speaker"),
    _create_additive_noise("Several other speakers", "multi_background_speakers"),
    _create_additive_noise("Complex scene", "complex_env", "complex_environments"),
    _create_additive_noise(
        "Complex scene, reverberant", "complex_env_reverb", "complex_environments_reverb"
    ),
    NoiseCondition(
        "Distortion", "distortion_rate_{}", "distortion_rate{}", "Distortion", "0.6", True
    ),
    NoiseCondition(
        "Packet loss", "packet_loss_rate_{}", "packet_loss_rate{}", "Loss (%)", "50", True
    ),
    NoiseCondition(
        "Distance", "rt60_400ms_distance_{}m", "different_distance_{}m", "Distance (m)", "5", True
    ),
    NoiseCondition(
        "Low-pass", "lowpass_filter_{}Hz", "lowpass_filtering_{}Hz", "Cut-off (Hz)", "100"
    ),
    # The published table shows reverberation, but the published average excludes it.
    NoiseCondition(
        "Reverberation", "reverb_rt60_{}ms", "reverberation_RT60_{}ms", "RT60 (ms)", None, True
    ),
)
ROBUSTNESS_DATASETS = tuple(
    noise.get_dataset_name(noise.worst_level) for noise in NOISE_CONDITIONS if noise.worst_level
)
"""The datasets that the `robustness` metric averages: the worst level of each noise condition."""
_NOISE_PREFIXES = tuple(
    name.partition("{")[0].lower()
    for noise in NOISE_CONDITIONS
    for name in (noise.directory_template, noise.prediction_template)
)


def get_grading_family(dataset: str) -> GradingFamily:
    """Return the grading family of `dataset`. Noise datasets are graded by matching."""
    return (
        GROUPS[GROUP_BY_DATASET[dataset]].family
        if dataset in GROUP_BY_DATASET
        else GradingFamily.MATCH
    )


def identify_dataset(files: Dataset, name: str) -> str | None:
    """Return the TELEVAL dataset that the file `name` belongs to, or None.

    The file name or a directory name identifies it. Every directory in `noise-zh` is a dataset.
    """
    path_parts = (get_stem(name), *files.list_parent_directories(name))
    for path_part, parent in zip(path_parts, (*path_parts[1:], ""), strict=True):
        if dataset_name := _DATASET_BY_NORMALIZED_NAME.get(
            normalize_name(path_part)
        ) or _find_noise_dataset(path_part):
            return dataset_name
        if normalize_name(parent) == normalize_name(NOISE_DIRECTORY):
            return path_part
    return None


def _find_noise_dataset(name: str) -> str | None:
    # The prefix test is a fast path. Suite detection calls this function for each of the thousands
    # of annotation files in a duplex dataset.
    if not name.lower().startswith(_NOISE_PREFIXES):
        return None
    return next(
        (
            noise.get_dataset_name(level)
            for noise in NOISE_CONDITIONS
            if (level := noise.parse_level(name))
        ),
        None,
    )
