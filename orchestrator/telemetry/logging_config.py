"""Logging for the server, workers and job processes: text on a terminal, and JSON otherwise."""

import logging
import os
import sys
from collections.abc import Mapping

from pythonjsonlogger.json import JsonFormatter

from duplex_sim.errors import InputError

type LogFields = Mapping[str, int | str]

FORMAT_VARIABLE = "ARENA_LOG_FORMAT"
JOB_FIELDS = ("run", "round", "job", "kind", "shard")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        field_texts = (
            f" {name}={getattr(record, name)}" for name in JOB_FIELDS if hasattr(record, name)
        )
        return super().formatMessage(record) + "".join(field_texts)


def start_logging(fields: LogFields | None = None) -> None:
    """Log to standard error, and add `fields` to every record of this process."""

    def add_fields(record: logging.LogRecord) -> bool:
        vars(record).update(fields or {})
        return True

    handler = logging.StreamHandler()
    handler.setFormatter(_create_formatter())
    handler.addFilter(add_fields)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("orchestrator").setLevel(logging.INFO)


def _create_formatter() -> logging.Formatter:
    # A job process inherits ARENA_LOG_FORMAT and standard error from its worker, so it selects the
    # same format.
    format_name = os.environ.get(FORMAT_VARIABLE) or ("text" if sys.stderr.isatty() else "json")
    match format_name.lower():
        case "text":
            return _TextFormatter("%(asctime)s %(levelname)s %(message)s")
        case "json":
            return JsonFormatter(
                ["levelname", "name", "message"],
                rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
                timestamp="time",
            )
    raise InputError(f"{FORMAT_VARIABLE} is {format_name!r}. Set it to json or text.")
