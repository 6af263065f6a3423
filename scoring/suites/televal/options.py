"""TELEVAL's suite options."""

from typing import Literal

from scoring.neural import NeuralSettings
from scoring.suite import CommaSeparated, Options


class TelevalOptions(Options, frozen=True):
    """The options of the `televal` suite."""

    for_scoring = ("matching", "truncate", "neural")

    datasets: CommaSeparated[str] = ()
    """The names of the datasets or groups to run, with `*` as a wildcard.

    An empty list selects all available datasets.
    """
    speech: Literal["usual", "all", "none"] = "usual"
    """The datasets in which the agent must also reply with speech.

    The value `usual` selects the empathy and dialect chit-chat datasets.
    """
    fields: dict[str, str] = {}  # noqa: RUF012
    """Maps a field that the suite reads to its name in the dataset, if the two differ."""
    matching: Literal["strict", "published"] = "strict"
    """How a reply that lists guesses is graded.

    With `strict` it fails. With `published` it can match, as it does in the official scorer.
    """
    truncate: bool = False
    """Whether to truncate a judge's grade to an integer before scaling, as the official scorer
    does.
    """
    neural: NeuralSettings = NeuralSettings()
