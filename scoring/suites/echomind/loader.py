"""Loads an EchoMind dataset and builds the dialogues of its four tasks."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import JsonValue

from duplex_sim.errors import InputError
from scoring.dataset import Dataset, Findings, get_stem, locate
from scoring.records import RECORD_EXTENSIONS, list_record_files, read_records
from scoring.samples import Track
from scoring.suites.echomind.options import (
    QUESTION_TASKS,
    VERSIONS,
    EchoMindOptions,
    PromptName,
    get_scenario_name,
)
from scoring.suites.echomind.scripts import (
    EchoMindScript,
    create_field_reader,
    get_cue_family,
    read_scripts,
    resolve_audio_path,
)
from scoring.text.choices import find_gold_index, shuffle_options, split_options
from scoring.turns.dialogues import Dialogue, UserTurn
from scoring.turns.multiple_choice import create_choice_gold, format_choice_prompt, read_prompt

PROMPT_DIRECTORY = Path(__file__).with_name("prompts")
_SCRIPT_FILE_PATTERN = re.compile(rf"script_info_({'|'.join(VERSIONS)})", re.IGNORECASE)


def list_script_files(dataset: Dataset) -> list[tuple[str, str]]:
    """Return the dataset version and the file name of each script file."""
    return [
        (name_match[1].lower(), name)
        for name in list_record_files(dataset)
        if (name_match := _SCRIPT_FILE_PATTERN.fullmatch(get_stem(name)))
    ]


def find_dialogues(
    dataset: Dataset, findings: Findings, options: EchoMindOptions
) -> list[Dialogue]:
    """Return the dialogues of the versions and tasks that `options` selects."""
    files = list_script_files(dataset)
    for requested_version in options.versions or ([] if files else VERSIONS[:1]):
        if requested_version not in dict(files):
            raise InputError(
                f"{dataset.path} has no "
                f"data_{requested_version}/script_info_{requested_version}.json."
            )
    dialogues: list[Dialogue] = []
    for version, file in files:
        if version not in (options.versions or VERSIONS):
            continue
        scripts = read_scripts(dataset, file, findings, options)
        if "transcription" in options.tasks:
            dialogues += (_build_transcription(version, script) for script in scripts)
        for task in (name for name in QUESTION_TASKS if name in options.tasks):
            dialogues += _read_questions(dataset, file, version, task, scripts, findings, options)
        if "conversation" in options.tasks:
            for prompt in dict.fromkeys(options.prompts):
                dialogues += _build_conversations(version, prompt, scripts, options)
            findings.notes += _describe_missing_data(file, scripts, options)
        loaded_tasks = {
            dialogue.gold["task"] for dialogue in dialogues if dialogue.gold["version"] == version
        }
        if (
            empty_tasks := [
                task_name for task_name in options.tasks if task_name not in loaded_tasks
            ]
        ) and not findings.problems:
            findings.problems.append(
                f"data_{version}: there are no items for {' or '.join(empty_tasks)}. Download the "
                "dataset again, or change the option tasks"
            )
    return dialogues


def _build_dialogue(
    version: str, task: str, item_id: str, turn: UserTurn, gold: dict[str, JsonValue]
) -> Dialogue:
    scenario = get_scenario_name(version, task, str(gold.get("prompt")))
    return Dialogue(
        id=f"{scenario}/{item_id}",
        scenario=scenario,
        language="en",
        turns=(turn,),
        gold={"version": version, "task": task, **gold},
    )


def _build_transcription(version: str, script: EchoMindScript) -> Dialogue:
    turn = UserTurn(
        track=Track(audio=script.clips_by_variant["target"].audio),
        text=_read_named_prompt("transcription"),
        transcript=script.transcript,
        label=script.cue,
    )
    gold: dict[str, JsonValue] = {"script": script.id, "variant": "target"}
    return _build_dialogue(version, "transcription", script.id, turn, gold)


def _read_questions(
    dataset: Dataset,
    script_file: str,
    version: str,
    task: str,
    scripts: Sequence[EchoMindScript],
    findings: Findings,
    options: EchoMindOptions,
) -> Iterator[Dialogue]:
    """Yield the multiple-choice questions of `task`, from the file next to `script_file`."""
    stem = locate(script_file, f"MCQ/{task}")
    if not (file := dataset.find_file(stem, *RECORD_EXTENSIONS)):
        findings.problems.append(
            f"{stem}.json: there is no such file. Pass the directory that contains it, or remove "
            f"{task} from the option tasks"
        )
        return
    fields = create_field_reader(options)
    # A question has no script id, so its audio path identifies its script.
    clips = {
        clip.audio: (script, variant, clip.cue)
        for script in scripts
        for variant, clip in script.clips_by_variant.items()
    }
    unmatched_count = 0
    for location, record in read_records(dataset, file, findings):
        with findings.about(location):
            question_id, audio_directory, file_name, question = (
                fields.text(record, field_name, needed=True)
                for field_name in ("question_id", "audio_dir", "audio_name", "question")
            )
            original_options = split_options(fields.get_required(record, "options_text"))
            answer_index = find_gold_index(fields.get_required(record, "answer"), original_options)
            shown_options = (
                original_options
                if options.seed is None
                else shuffle_options(original_options, options.seed, question_id)
            )
            audio_path = resolve_audio_path(script_file, f"{audio_directory}/{file_name}")
            script, variant, cue = clips.get(audio_path, (None, None, None))
            unmatched_count += script is None
            turn = UserTurn(
                track=Track(audio=audio_path),
                text=format_choice_prompt(
                    PROMPT_DIRECTORY / "question.txt", shown_options, question=question
                ),
                transcript=script.transcript if script else "",
                label=cue or "",
            )
            gold: dict[str, JsonValue] = {
                **create_choice_gold(
                    shown_options,
                    answer_index
                    if shown_options == original_options
                    else shown_options.index(original_options[answer_index]),
                ),
                "is_shuffled": shown_options != original_options,
                "question": question,
                "question_type": str(fields.get(record, "question_type") or "") or None,
                "script": script.id if script else None,
                "variant": variant,
            }
            yield _build_dialogue(version, task, question_id, turn, gold)
    if unmatched_count and not findings.problems:
        findings.notes.append(
            f"{file}: {unmatched_count:,} questions refer to a clip that belongs to no script, so "
            "they count in the accuracy, but not in the results by cue or script"
        )


def _build_conversations(
    version: str, prompt: PromptName, scripts: Sequence[EchoMindScript], options: EchoMindOptions
) -> Iterator[Dialogue]:
    for script in scripts:
        for variant, clip in script.clips_by_variant.items():
            if variant not in options.variants:
                continue
            turn = UserTurn(
                track=Track(audio=clip.audio),
                text=_build_instruction(prompt, script),
                wants_audio=options.speech,
                transcript=script.transcript,
                label=clip.cue or "",
            )
            gold: dict[str, JsonValue] = {
                "script": script.id,
                "variant": variant,
                "prompt": prompt,
                "topic": script.topic,
                "reference": clip.reference,
                "reference_audio": clip.reference_audio,
            }
            yield _build_dialogue(version, "conversation", f"{script.id}/{variant}", turn, gold)


def _build_instruction(prompt: PromptName, script: EchoMindScript) -> str | None:
    """Return the text instruction for `prompt`, or None for the prompt `no`.

    The text is the same for all three variants of a script, so it does not reveal the variant.
    """
    if prompt == "no":
        return None
    basic = _read_named_prompt("basic").format(topic=script.topic)
    return (
        basic
        if prompt == "basic"
        else f"{basic}\n{_read_named_prompt(f'enhance-{get_cue_family(script.cue)}')}"
    )


def _describe_missing_data(
    file: str, scripts: Sequence[EchoMindScript], options: EchoMindOptions
) -> Iterator[str]:
    """Yield a note for each kind of missing clip, cue or reference reply in `scripts`."""
    for variant in options.variants:
        applicable_scripts = [
            script
            for script in scripts
            if (variant, get_cue_family(script.cue)) != ("neutral", "speaker")
        ]
        clips = [
            script.clips_by_variant[variant]
            for script in applicable_scripts
            if variant in script.clips_by_variant
        ]
        if missing_clip_count := len(applicable_scripts) - len(clips):
            yield f"{file}: {missing_clip_count:,} scripts have no {variant} clip"
        if missing_cue_count := sum(clip.cue is None for clip in clips):
            yield (
                f"{file}: {missing_cue_count:,} {variant} clips have no cue, so they get no C4 or "
                "VES. If the dataset has a field for the cue, select it with --set "
                "fields.alternative_cue=NAME"
            )
        if missing_reference_count := sum(clip.reference is None for clip in clips):
            yield (
                f"{file}: {missing_reference_count:,} {variant} clips have no reference reply to "
                "compare with"
            )


def _read_named_prompt(name: str) -> str:
    return read_prompt(PROMPT_DIRECTORY / f"{name}.txt")
