"""The registry of suites.

A suite is either a subpackage here that defines `SUITE`, or an entry point of another package.
"""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from duplex_sim.errors import InputError
from scoring.dataset import Dataset
from scoring.suite import AnySuite, Suite

ENTRY_POINT_GROUP = "duplex_arena.suites"
EXAMPLE_PREFIX = "example:"


@cache
def list_suites() -> dict[str, AnySuite]:
    """Return the built-in suites and those of installed plug-ins, keyed by name."""
    package_names = (module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)
    built_in_suites = (
        importlib.import_module(f"{__name__}.{name}").SUITE for name in package_names
    )
    suites = {suite.name: suite for suite in built_in_suites}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            suite = entry_point.load()
        except Exception as error:
            raise InputError(
                f"The suite at {entry_point.value} cannot be loaded: {error!r}"
            ) from error
        if not isinstance(suite, Suite):
            raise InputError(f"{entry_point.value} must be an instance of a Suite's subclass.")
        if suites.setdefault(suite.name, suite) is not suite:
            raise InputError(
                f"The suite at {entry_point.value} needs a unique name: {suite.name} is taken."
            )
    return suites


def get_suite(name: str) -> AnySuite:
    """Return the suite called `name`, or raise an `InputError` that lists the valid names."""
    suites = list_suites()
    if name not in suites:
        raise InputError(f"There is no suite called {name}. Choose from: {', '.join(suites)}.")
    return suites[name]


def choose_suite(dataset: Dataset, name: str | None) -> AnySuite:
    """Return the suite called `name` or, without a name, the one that recognises `dataset`."""
    if name:
        return get_suite(name)
    suites = list_suites().values()
    matching_suites = [suite for suite in suites if suite.recognises(dataset)]
    if len(matching_suites) > 1:
        names = " and ".join(suite.name for suite in matching_suites)
        raise InputError(f"{dataset.path} holds data for {names}. Choose one with --suite.")
    if not matching_suites:
        layouts = "".join(f"\n  {suite.name}: {suite.layout}" for suite in suites)
        raise InputError(f"{dataset.path} is in no known layout. These are known:{layouts}")
    return matching_suites[0]


def resolve_dataset_path(argument: str) -> Path:
    """Return the path for `argument`, which is a path or `example:NAME` for a bundled dataset."""
    if not argument.startswith(EXAMPLE_PREFIX):
        return Path(argument)
    suite = get_suite(argument.removeprefix(EXAMPLE_PREFIX))
    if suite.example is None:
        raise InputError(f"The suite {suite.name} comes with no example.")
    return suite.example
