"""Tests of the settings, batching and caching of model-based metrics, without real models."""

import sys

import numpy as np
import pytest

from scoring.neural import (
    ModelError,
    NeuralMetric,
    NeuralScorer,
    NeuralSettings,
    check_models,
    metrics,
)
from scoring.text.labels import normalize_label


def test_all_enables_every_default_model_and_keeps_an_explicit_model():
    models = NeuralSettings(metrics="all", models={"similarity": "mine"}).models
    assert set(models) == set(NeuralMetric) - {NeuralMetric.DIALECT}
    assert models[NeuralMetric.SIMILARITY] == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "dnsmos, utmos"}, "Choose from"),
        ({"metrics": ["dialect"]}, "no default model"),
        ({"models": {"dnsmos": "mine"}}, "cannot be changed"),
        ({"metrics": 1}, "valid tuple"),
    ],
)
def test_invalid_metric_settings_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        NeuralSettings(**options)


def test_a_disabled_metric_is_null_and_has_a_reason(tmp_path):
    neural = NeuralScorer(NeuralSettings(), tmp_path)
    assert neural.compute_meteor([("a", "a"), ("a", "")]) == [None, None]
    assert neural.compute_dnsmos(np.ones(16_000, np.float32) for _ in range(2)) == [None, None]
    assert "--set neural.metrics=dnsmos" in neural.get_disabled_reason(NeuralMetric.DNSMOS)


def test_a_missing_extra_is_a_clear_error_only_for_a_suite_that_needs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    settings = NeuralSettings(metrics="dnsmos")
    check_models(settings, [NeuralMetric.SIMILARITY])
    with pytest.raises(ModelError, match=r"pip install '\.\[models\]'"):
        check_models(settings, [NeuralMetric.DNSMOS])


def test_clips_are_consumed_in_batches_and_scored_once(tmp_path, monkeypatch):
    consumed, scored = [], []

    def generate_clips():
        for n in range(1, 41):
            consumed.append(n)
            yield np.full(8_000, n / 64, np.float32)

    def score_batch(batch):
        scored.extend(batch)
        assert len(consumed) - len(scored) == 0 < len(batch) <= metrics.MAX_BATCH_CLIPS
        return [{"overall": float(clip[0]) * 64} for clip in batch]

    monkeypatch.setattr(metrics, "_load_model", lambda *_: score_batch)
    for _ in range(2):
        neural = NeuralScorer(NeuralSettings(metrics="dnsmos"), tmp_path)
        assert neural.compute_dnsmos(generate_clips()) == list(range(1, 41))
    assert len(scored) == 40


def test_a_nan_score_raises_model_error_and_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_load_model", lambda *_: lambda batch: [{"cosine": np.nan}])
    with pytest.raises(ModelError):
        NeuralScorer(NeuralSettings(metrics="similarity"), tmp_path).compute_similarity(
            [("a", "b")]
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("生气/angry", "anger"),
        ("Pleasant Surprise", "surprise"),
        ("粤语", "cantonese"),
        (" Ridicule.", "ridicule"),
        ("ｓａｄ", "sadness"),
        ("sad/angry", "sad/angry"),
    ],
)
def test_labels_are_normalized_to_canonical_names(label, expected):
    assert normalize_label(label) == expected
