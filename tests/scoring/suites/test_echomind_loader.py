import json
import shutil
import struct

import numpy as np
import pytest
import soundfile

from duplex_sim.audio import read_audio
from duplex_sim.errors import InputError
from scoring.settings import Scoring
from scoring.suites.echomind import SUITE
from scoring.suites.echomind.speech_grading import ReferenceSpeechIndex
from tests.support.grading_helpers import load_checked_dataset

SCRIPT_FILE = "data_synthesis/script_info_synthesis.json"


@pytest.fixture
def dataset_directory(tmp_path):
    return shutil.copytree(SUITE.example, tmp_path / "data")


def rewrite_file(path, transform):
    path.write_text(transform(path.read_text()))


def test_the_prompts_add_the_topic_and_then_the_family_of_the_cue_but_never_the_cue():
    samples = load_checked_dataset(
        SUITE.example, tasks="conversation", prompts="basic,enhance"
    ).samples
    texts = {
        sample.id.removeprefix("synthesis-conversation-"): sample.turns[0].text
        for sample in samples
    }
    assert "travel" in texts["basic/id_2/target"]
    assert texts["enhance/id_2/target"] == texts["enhance/id_2/neutral"]
    hints = [
        texts[f"enhance/id_{script_number}/target"].removeprefix(
            texts[f"basic/id_{script_number}/target"]
        )
        for script_number in "1234"
    ]
    assert (len(set(hints)), hints[1]) == (3, hints[2])
    assert not any("rain" in text or "female" in text for text in texts.values())


def test_a_user_clip_is_never_matched_as_the_reference_reply():
    dataset = load_checked_dataset(SUITE.example)
    scoring = Scoring(options={"reference_speech": str(SUITE.example / "data_synthesis")})
    with pytest.raises(InputError, match="contains no reference reply for any clip"):
        SUITE.check_scorable(dataset.samples, scoring)


def test_references_with_the_same_name_are_distinguished_by_directory(tmp_path):
    for cue_directory in ("alarm", "rain"):
        (tmp_path / cue_directory).mkdir()
        (tmp_path / cue_directory / "id_2_rain_travel_target.wav").touch()
    names = ReferenceSpeechIndex(
        str(tmp_path), load_checked_dataset(SUITE.example, tasks="conversation").samples
    ).names
    assert list(names.values()) == ["rain/id_2_rain_travel_target.wav"]


def test_missing_audio_stops_the_run_before_it_starts(dataset_directory):
    (dataset_directory / "data_synthesis/audio/rain/id_2_rain_travel_neutral.opus").unlink()
    with pytest.raises(InputError, match=r"id_2_rain_travel_neutral\.opus: there is no such file"):
        load_checked_dataset(dataset_directory)


def test_a_stereo_wav_with_a_space_in_its_name_and_a_wrong_length_is_read(dataset_directory):
    old_path = dataset_directory / "data_synthesis/audio/rain/id_2_rain_travel_target.opus"
    new_path, audio = old_path.with_name("id_2 rain.wav"), read_audio(old_path, 44_100)
    soundfile.write(new_path, np.column_stack([audio, audio]), 44_100)
    content = bytearray(new_path.read_bytes())
    for offset in (4, content.index(b"data") + 4):
        struct.pack_into("<I", content, offset, 2**31)
    new_path.write_bytes(content)
    rewrite_file(
        dataset_directory / SCRIPT_FILE, lambda text: text.replace(old_path.name, new_path.name)
    )
    [track] = load_checked_dataset(dataset_directory, tasks="transcription").samples[1].tracks
    assert track.audio.endswith("id_2 rain.wav")
    assert track.duration_s == pytest.approx(len(audio) / 44_100, abs=1e-3)


def test_a_speaker_trait_has_no_neutral_variant_even_if_one_is_named(dataset_directory):
    scripts = json.loads((dataset_directory / SCRIPT_FILE).read_text())
    scripts[0]["neutral_audio_info"] = {"neutral_input_audio_file": "female/absent.wav"}
    (dataset_directory / SCRIPT_FILE).write_text(json.dumps(scripts))
    assert (
        len(
            load_checked_dataset(
                dataset_directory, tasks="conversation", variants="neutral"
            ).samples
        )
        == 3
    )


@pytest.mark.parametrize(
    ("file", "default_key", "field_name", "name"),
    [
        (SCRIPT_FILE, '"transcript"', "transcript", "spoken_line"),
        (SCRIPT_FILE, '"target_response"', "reference", "target_ideal"),
        ("data_synthesis/MCQ/*.json", '"answer"', "answer", "right_one"),
    ],
)
def test_a_missing_field_error_lists_the_available_fields_and_the_option(
    dataset_directory, file, default_key, field_name, name
):
    for path in dataset_directory.glob(file):
        rewrite_file(path, lambda text: text.replace(default_key, f'"{name}"'))
    with pytest.raises(
        InputError, match=rf"1 problem:\n.*fields are: .*{name}.*fields\.{field_name}="
    ):
        load_checked_dataset(dataset_directory)
    assert len(load_checked_dataset(dataset_directory, fields={field_name: name}).samples) == 27


def test_a_question_whose_clip_has_no_script_is_kept_with_a_note(dataset_directory):
    audio = dataset_directory / "data_synthesis/audio"
    shutil.copytree(audio / "rain", audio / "other")
    rewrite_file(
        dataset_directory / "data_synthesis/MCQ/reasoning.json",
        lambda text: text.replace('"rain"', '"other"'),
    )
    dataset = load_checked_dataset(dataset_directory, tasks="reasoning")
    assert [sample.gold["script"] for sample in dataset.samples] == ["id_1", None, "id_3", "id_4"]
    assert "1 questions refer to a clip that belongs to no script" in dataset.notes[0]


def test_a_seed_shuffles_the_options_and_updates_the_answer_index():
    def load_options_and_answers(**options):
        samples = load_checked_dataset(SUITE.example, tasks="understanding", **options).samples
        return [sample.gold["options"] for sample in samples], [
            sample.gold["options"][sample.gold["answer"]] for sample in samples
        ]

    (original_order, answers), (shuffled_order, shuffled_answers) = (
        load_options_and_answers(),
        load_options_and_answers(seed=1),
    )
    assert shuffled_order != original_order
    assert answers == shuffled_answers
