"""An example suite plug-in, which checks whether each reply contains an expected word.

Its dataset is a directory with a file words.jsonl. Each line of that file has the form {"audio":
"1.wav", "word": "Paris"}.
"""

from collections.abc import Iterator, Mapping, Sequence

from scoring.suite_api import (
    Answer,
    Dataset,
    Dialogue,
    Fields,
    Findings,
    Marking,
    Measure,
    Options,
    Record,
    Scoring,
    Tally,
    Total,
    Track,
    TurnSuite,
    UserTurn,
    locate,
    read_records,
)

FIELDS = Fields({"audio": [], "word": []})


class WordOptions(Options, frozen=True):
    """The options that a user can change with `--set`."""

    prompt: str = "Answer in one word."


class WordSpotting(TurnSuite[WordOptions]):
    """A suite whose final score is the percentage of replies that contain the expected word."""

    name = "word-spotting"
    layout = "words.jsonl and its audio"
    options_type = WordOptions

    def recognises(self, dataset: Dataset) -> bool:
        return "words.jsonl" in dataset.names

    def find_samples(
        self, dataset: Dataset, findings: Findings, options: WordOptions
    ) -> Sequence[Dialogue]:
        dialogues = []
        for location, record in read_records(dataset, "words.jsonl", findings):
            with findings.about(location):
                audio = locate("words.jsonl", FIELDS.text(record, "audio", needed=True))
                turn = UserTurn(track=Track(audio=audio), text=options.prompt)
                gold: Record = {"word": FIELDS.text(record, "word", needed=True)}
                dialogues.append(
                    Dialogue(id=audio, scenario="words", language="en", turns=(turn,), gold=gold)
                )
        return dialogues

    def mark(self, answers: Sequence[Answer], marking: Marking[WordOptions]) -> Iterator[Record]:
        for answer in answers:
            word = str(answer.dialogue.gold["word"])
            yield {"success": word.lower() in answer.text().lower(), "word": word}

    def measures(self, rows: Sequence[Record], options: WordOptions) -> Mapping[str, Measure]:
        return {"success": Measure.rate("success")}

    def totals(self, tally: Tally, scoring: Scoring) -> dict[str, Total]:
        return {"final": tally.total("success")}


SUITE = WordSpotting()
