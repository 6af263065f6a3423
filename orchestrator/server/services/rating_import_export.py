"""Import and export of a listening test's ratings as spreadsheets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from sqlalchemy import insert, select, update

from duplex_sim.errors import InputError
from orchestrator.server.listening.assignment import generate_item_id
from orchestrator.server.listening.clip_sync import (
    get_clips_by_id,
    get_raters_by_id,
    list_rated_items,
)
from orchestrator.server.listening.score_source import get_rated_dimensions, is_not_disqualified
from orchestrator.server.services import listening_admin
from orchestrator.server.store import Caller, Store, Transaction
from orchestrator.server.store.listening_tables import Rater, RatingItem, ReplyClip
from orchestrator.server.store.tables import Submission
from scoring.dataset import Findings
from scoring.ratings.spreadsheet import RatingStatus, parse_rating_rows
from scoring.tables.formats import parse_table

FILE_LABEL = "The file"
"""The name by which error messages refer to the imported file."""
MAX_IMPORT_RATINGS, MAX_IMPORT_RATERS = 50_000, 500
"""The limits for one file, since an import blocks other writers.

For comparison, a listening test of the size of the HumDial challenge has 24,000 ratings.
"""


class RatingImportSummary(BaseModel):
    """The numbers of rows that an import processed, by outcome."""

    added: int = 0
    changed: int = 0
    unchanged: int = 0
    skipped: int = 0
    """The number of rows that have no scores, or were exported as ratings that do not count."""
    new_raters: list[str] = []


def export_rating_rows(tx: Transaction, round_id: str) -> list[dict[str, Any]]:
    """Return one row for each rating, except attention checks. The rows identify the teams."""
    dimensions = get_rated_dimensions(listening_admin.get_rated_round(tx, round_id))
    clips, raters, rows = get_clips_by_id(tx, round_id), get_raters_by_id(tx, round_id), []
    for item in list_rated_items(tx, round_id, ~RatingItem.is_check):
        clip, rater = clips[item.clip_id], raters[item.rater_id]
        submission, status = (
            clip.submission,
            RatingStatus.EXCLUDED if rater.excluded else RatingStatus.COUNTED,
        )
        rows.append(
            {
                "clip": clip.id,
                "entry": submission.id,
                "team": submission.team.name if submission.team else submission.name,
                "language": clip.language,
                "sample": clip.sample,
                "turn": clip.turn,
                "rater": rater.name,
                **{name: item.marks[name] for name in dimensions},
                "status": (status if clip.is_live else RatingStatus.VOID).value,
                "source": "page" if item.heard_at else "import",
                "rated_at": item.rated_at.isoformat(timespec="seconds"),
            }
        )
    return rows or [dict.fromkeys(("clip", "rater", *dimensions))]


def list_required_clips(tx: Transaction, round_id: str) -> list[ReplyClip]:
    """Return the clips that the test needs, ordered by dialogue and then by their random ids."""
    listening_admin.get_rated_round(tx, round_id)
    live_clips = (
        select(ReplyClip).join(Submission).where(ReplyClip.round_id == round_id, ReplyClip.is_live)
    )
    clips = tx.db.scalars(live_clips.where(is_not_disqualified()))
    return sorted(clips, key=lambda clip: (clip.language, clip.sample, clip.id))


def import_ratings(
    store: Store, caller: Caller, round_id: str, content: bytes
) -> RatingImportSummary:
    """Import the ratings in the spreadsheet `content`. The import is atomic and idempotent."""
    with store.begin_read(caller) as tx:
        dimensions = get_rated_dimensions(listening_admin.get_rated_round(tx, round_id))
    findings = Findings()
    rows = parse_table(content, FILE_LABEL, ["clip", "rater", *dimensions], ["status", "source"])
    scores_by_line = parse_rating_rows(rows, dimensions, findings)
    if len(scores_by_line) > MAX_IMPORT_RATINGS:
        raise InputError(
            f"{FILE_LABEL} has more than {MAX_IMPORT_RATINGS:,} ratings. "
            "Split it into smaller files."
        )
    if len({rows[line]["rater"] for line in scores_by_line}) > MAX_IMPORT_RATERS:
        raise InputError(
            f"{FILE_LABEL} names more than {MAX_IMPORT_RATERS} raters. Split it by rater."
        )
    with store.begin_write(caller) as tx:
        listening_admin.get_open_test(tx, round_id)
        batch = _RatingBatch(tx, round_id)
        for line, scores in scores_by_line.items():
            with findings.about(f"line {line}"):
                batch.add_row(rows[line], scores)
        findings.raise_problems(Path(FILE_LABEL))
        batch.save()
        batch.counts.skipped = len(rows) - len(scores_by_line)
        tx.record_audit_event("listening.import", f"round {round_id}", **batch.counts.model_dump())
    return batch.counts


class _RatingBatch:
    """A batch of imported ratings. It loads the test's clips, raters and items once per file."""

    def __init__(self, tx: Transaction, round_id: str) -> None:
        self.counts = RatingImportSummary()
        self._tx, self._round_id = tx, round_id
        item_columns = select(
            RatingItem.id,
            RatingItem.clip_id,
            RatingItem.rater_id,
            RatingItem.marks,
            RatingItem.heard_at,
        )
        items = tx.db.execute(
            item_columns.join(ReplyClip).where(ReplyClip.round_id == round_id, ~RatingItem.is_check)
        )
        self._clips = get_clips_by_id(tx, round_id)
        self._raters = {
            (rater.language, rater.name): rater for rater in get_raters_by_id(tx, round_id).values()
        }
        self._items = {(item.clip_id, item.rater_id): item for item in items}
        self._seen_keys: set[tuple[str, int]] = set()
        self._new_items: list[dict[str, Any]] = []
        self._corrected_items: list[dict[str, Any]] = []

    def add_row(self, row: Mapping[str, str], scores: Mapping[str, float]) -> None:
        """Validate one `row`, and add its `scores` to the batch as a new or corrected rating."""
        clip_id, rater_name = row["clip"].lower(), row["rater"]
        clip = self._clips.get(clip_id)
        if clip is None:
            raise InputError(f"this test has no clip {clip_id!r}")
        if not clip.is_live:
            raise InputError(
                f"{clip_id} is no longer in the test, because of a rerun or a change to the "
                "shortlist, the dialogues or the judged turn. Remove its rows"
            )
        key = clip.id, self._get_or_create_rater(clip.language, rater_name).id
        if key in self._seen_keys:
            raise InputError(f"{rater_name} has rated {clip_id} on an earlier line")
        self._seen_keys.add(key)
        item = self._items.get(key)
        stored_scores = item.marks if item else None
        if stored_scores == scores:
            self.counts.unchanged += 1
            return
        if row["source"] and stored_scores is None:
            # A spreadsheet converts a name such as 01 to 1, which would count as a second rater.
            raise InputError(
                f"the row comes from an export, but no rating of {clip_id} is stored under the "
                f"name {rater_name}. Restore the rater's name, or clear the source column if it "
                "is a new rating"
            )
        if item and stored_scores and item.heard_at:
            raise InputError(
                f"{rater_name} gave {clip_id} different scores on the rating page, and an import "
                "cannot overwrite those"
            )
        self.counts.changed += stored_scores is not None
        self.counts.added += stored_scores is None
        rating = {"marks": scores, "rated_at": self._tx.now, "heard_at": None}
        if item:
            self._corrected_items.append(rating | {"id": item.id})
        else:
            self._new_items.append(
                rating | {"id": generate_item_id(), "clip_id": key[0], "rater_id": key[1]}
            )

    def save(self) -> None:
        """Write the batch with bulk statements, since the transaction blocks other writers."""
        for statement, rows in (
            (insert(RatingItem), self._new_items),
            (update(RatingItem), self._corrected_items),
        ):
            if rows:
                self._tx.db.execute(statement, rows)

    def _get_or_create_rater(self, language: str, name: str) -> Rater:
        if (key := (language, name)) not in self._raters:
            rater = listening_admin.get_or_create_rater(self._tx, self._round_id, language, name)
            if (language, rater.name) not in self._raters:
                self.counts.new_raters.append(f"{name} ({language})")
            self._raters[key] = self._raters[language, rater.name] = rater
        return self._raters[key]
