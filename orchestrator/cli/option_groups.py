"""Lets several commands share a dataclass of options. Typer supports only flat signatures."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that each dataclass parameter becomes one option for each field."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    if not groups:
        return command
    group_parameters = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def call_with_groups(**arguments: Any) -> None:
        group_instances = {
            name: group(**{field: arguments.pop(field) for field in group_parameters[name]})
            for name, group in groups.items()
        }
        command(**arguments, **group_instances)

    flat_parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, declared_parameter in parameters.items()
        for parameter in (
            group_parameters[name].values() if name in groups else [declared_parameter]
        )
    ]
    call_with_groups.__dict__["__signature__"] = inspect.Signature(flat_parameters)
    call_with_groups.__annotations__ = {
        parameter.name: parameter.annotation for parameter in flat_parameters
    }
    return call_with_groups
