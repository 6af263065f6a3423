from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_sim.errors import InputError
from orchestrator.server.model.challenge_file import parse_challenge
from orchestrator.server.model.enums import JobKind
from orchestrator.server.model.specs import ChallengeSpec, RoundSpec
from orchestrator.server.queue.leases import JobOutcome
from tests.support.server.harness import ROUND_SPEC, parametrize_databases

CHALLENGE_YAML = "id: cup\ntitle: Cup\nrounds:\n  - id: dev\n    dataset: demo\n"
ROUND_KEYS = [*RoundSpec.model_fields, "<<", "? [a]", "&a a"]
YAML_SCALARS = st.text(max_size=5) | st.sampled_from(
    [
        *(
            "",
            "~",
            "0",
            "-1",
            "1e400",
            "nan",
            "9" * 30,
            "*a",
            "!!binary x",
            '"\\ud800"',
            "|",
            "mix",
        ),
        *("listen", "white=10", "white=nan", "2999-12-31 23:59 AoE", "example:none", "s3://"),
        *("http://judge.invalid/v1", "http://[", "recorded", "humdial-2026", "humdial-emotion"),
    ]
)
NESTED_KEYS = st.sampled_from(
    ["url", "model", "metric", "cpus", "name", "image", "parts", "weights"]
)
YAML_VALUES = st.recursive(
    YAML_SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(NESTED_KEYS, inner, max_size=2).map(
            lambda pairs: "{" + ", ".join(map(": ".join, pairs.items())) + "}"
        )
    ),
    max_leaves=4,
)


def parse_round_with_line(line):
    """Parse the minimal challenge file with `line` added to its round, and return the round."""
    return parse_challenge(f"{CHALLENGE_YAML}    {line}\n").rounds[0]


@pytest.mark.parametrize(
    "deadline_text",
    [
        "2030-03-01 23:30 AoE",
        "2030-03-01 23:30:00 aoe",
        "2030-03-02T11:30:00Z",
        "'2030-03-02 11:30 UTC'",
        "2030-03-02T19:30+08:00",
        "2030-03-02 19:30 +0800",
        "2030-03-02 19:30 UTC+8",
        "2030-03-02 17:00 GMT+5:30",
        "2030-03-01 23:30 UTC-12",
        "2030-03-01 23:30 UTC\N{MINUS SIGN}12",
        "2030/3/1, 23:30\N{NO-BREAK SPACE}(AoE)",
        "2030-03-02 6:30 -5",
    ],
)
def test_a_deadline_is_parsed_in_common_date_and_time_zone_formats(deadline_text):
    assert parse_round_with_line(f"deadline: {deadline_text}").deadline == datetime(
        2030, 3, 2, 11, 30, tzinfo=UTC
    )


@pytest.mark.parametrize(
    "deadline_text",
    [
        "2030-03-01",
        "2030-03-01 23:59:59",
        "2030-03-01 23:59 CST",
        "2030-02-30 10:00 UTC",
        "1900",
        "2030-03-01 11:59PM",
        "2030-03-01 10:00 +08:75",
        "01/03/2030 10:00 UTC",
    ],
)
def test_an_ambiguous_or_invalid_deadline_is_rejected_with_an_example(deadline_text):
    with pytest.raises(InputError, match=r"rounds\.0\.deadline: .* such as 2027"):
        parse_round_with_line(f"deadline: {deadline_text}")


def test_a_file_may_have_a_bom_crlf_blank_values_and_strings_that_resemble_other_types():
    text = "\ufeff" + CHALLENGE_YAML + "    title: no  # Norway\n    deadline:\n    judge: ~\n"
    spec = parse_challenge(text.replace("cup", "2030").replace("\n", "\r\n"))
    assert (spec.id, spec.rounds[0].title, spec.rounds[0].deadline) == ("2030", "no", None)
    assert spec.rounds[0].visibility == "hidden"


@pytest.mark.parametrize("merge_value", ["*dev", "[*dev, {counts: best}]"])
def test_a_round_can_merge_another_round_and_override_keys(merge_value):
    text = CHALLENGE_YAML.replace("- id", "- &dev\n    counts: latest\n    id")
    final = parse_challenge(f"{text}  - <<: {merge_value}\n    id: final\n").rounds[1]
    assert (final.id, final.dataset, final.counts) == ("final", "demo", "latest")


def test_a_relative_dataset_path_is_resolved_against_the_directory_of_the_file(tmp_path):
    text = CHALLENGE_YAML.replace("demo", "sets/dev")
    assert parse_challenge(text, tmp_path).rounds[0].dataset_path == tmp_path / "sets/dev"
    with pytest.raises(InputError, match="absolute path"):
        parse_challenge(text)
    with pytest.raises(InputError, match="unknown home directory"):
        parse_challenge(CHALLENGE_YAML.replace("demo", "~no-such-user/dev"), tmp_path)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("dedline: 2030-03-01 10:00 UTC", "dedline"),
        ("quota: {per_day: 0}", "quota.per_day"),
        ("resources: {cpus: nan}", "resources.cpus"),
        ("dataset: demo", "duplicate key"),
        ("entries_from: dev", "another round"),
        ('title: "\\0"', "title"),
        ('title: "\\UFFFFFFFF"', "not valid YAML"),
        ("title: a\n\tseed: 1", "Line 7 has a tab"),
        ("title:\xa0a\n    seed: 1", "Line 6 has a no-break space"),
        ("title\uff1aa\n    seed: 1", "Line 6 has a fullwidth colon"),
        ("title: a: b", "line 6: mapping values"),
        ("entries_from: Dev", "entries_from: use up to 63 lower-case"),
        ("<<: 5", "not valid YAML"),
        ("title: &a [*a]", "YAML|title"),
        (
            "opens: 2030-03-02 10:00 UTC\n    deadline: 2030-03-01 10:00 UTC",
            "must be later than opens",
        ),
    ],
)
def test_the_error_message_identifies_the_invalid_input(line, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_round_with_line(line)


def test_enum_values_are_case_insensitive():
    spec = parse_round_with_line("visibility: Public\n    rules: HumDial-2026")
    assert (spec.visibility, spec.rules) == ("public", "humdial-2026")


@given(st.dictionaries(st.sampled_from(ROUND_KEYS), YAML_VALUES, max_size=3))
def test_any_file_raises_an_input_error_or_survives_a_json_round_trip(edits):
    keys = {"id": "dev", "dataset": "demo"} | edits
    text = "id: c\ntitle: C\nrounds:\n-\n" + "".join(f"  {key}: {keys[key]}\n" for key in keys)
    with suppress(InputError):
        spec = parse_challenge(text)
        assert ChallengeSpec.model_validate_json(spec.model_dump_json()) == spec
        for round_ in spec.rounds:
            assert round_.get_agent_conditions()["dataset"] == round_.dataset


def test_exponential_alias_expansion_is_rejected():
    lines = [
        f"k{level}: &k{level} [{', '.join([f'*k{level - 1}'] * 10)}]" for level in range(1, 10)
    ]
    with pytest.raises(InputError, match="expand to more than 100,000 values"):
        parse_challenge("\n".join(["k0: &k0 a", *lines]))


@parametrize_databases
def test_a_file_with_one_invalid_round_changes_nothing(harness, tmp_path):
    for invalid_fields in (
        f"dataset: {tmp_path / 'missing'}",
        "dataset: demo, entries_from: missing",
    ):
        document = {"yaml": f"{CHALLENGE_YAML}  - {{id: final, {invalid_fields}}}"}
        error_response = harness.call_api("organiser", "POST", "/challenges/yaml", document, 422)
        assert "Round final" in error_response["detail"]
    assert harness.call_api(None, "GET", "/challenges") == []


def test_an_edit_with_a_stale_revision_is_rejected_if_it_would_overwrite_a_change(harness):
    harness.apply_round()
    revisions = harness.apply_round("final")["revisions"]

    def save_challenge(status=200, title="Cup", **round_):
        edit = {
            "id": "cup",
            "title": title,
            "rounds": [ROUND_SPEC | round_],
            "revisions": revisions,
        }
        return harness.call_api("organiser", "POST", "/challenges", edit, status)

    save_challenge(id="dev", counts="latest")
    save_challenge(id="dev", counts="latest")
    assert "saved the round dev since" in save_challenge(409, id="dev", seed=1)["detail"]
    save_challenge(id="new")
    save_challenge(409, id="new", seed=1)
    save_challenge(id="final", title="Spring cup")
    assert "saved the challenge cup since" in save_challenge(409, id="final")["detail"]
    harness.call_api(
        "organiser",
        "POST",
        "/challenges/yaml",
        {"yaml": CHALLENGE_YAML, "revisions": revisions},
        409,
    )
    [public_view] = harness.call_api(None, "GET", "/challenges")
    assert (public_view["title"], public_view["rounds"][0]["counts"]) == ("Spring cup", "latest")
    assert public_view["revisions"] is None
    assert harness.apply_round()["rounds"][0]["counts"] == "best"


def test_agent_conditions_can_change_only_until_a_shard_has_started(harness):
    harness.open_round()
    harness.submit_reference("Red")
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    harness.apply_round(samples_per_shard=4)
    harness.complete_jobs(excluded_kind=JobKind.SHARD)
    assert (harness.claim_job().total, harness.claim_job()) == (4, None)
    assert (
        "stress cannot change"
        in harness.apply_round(samples_per_shard=4, seed=1, status=409)["detail"]
    )


def test_submissions_wait_for_a_rejected_dataset_to_be_fixed_without_seeing_its_error(harness):
    harness.apply_round()
    harness.finish_job(harness.claim_job(), JobOutcome("refused", "secret-17.wav is empty"))
    submission_id = harness.submit_reference("Red")
    harness.complete_jobs()
    round_view = harness.call_api("Red", "GET", "/rounds/dev")
    assert (round_view["dataset_state"], harness.get_submission(submission_id)["state"]) == (
        "refused",
        "checking",
    )
    assert "secret-17" not in str([round_view, harness.get_submission(submission_id, "Red")])
    harness.apply_round()
    harness.complete_jobs()
    assert harness.get_submission(submission_id)["state"] == "done"


def test_a_part_of_a_mix_needs_only_its_name():
    parts = "{listen: , duplex: {suite: humdial-duplex}}"
    mix = "{id: r, dataset: /d, suite: mix, options: {parts: " + parts + "}}"
    text = "{id: c, title: C, rounds: [" + mix + "]}"
    assert list(parse_challenge(text).rounds[0].options["parts"]) == ["listen", "duplex"]
