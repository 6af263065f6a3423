"""Batched computation of model-based metrics over a stream of replies, with a disk cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, to_pcm
from duplex_sim.errors import PlatformError
from scoring.common.cache import Cache, compute_audio_hash, compute_cache_key
from scoring.common.progress import Progress, ignore_progress
from scoring.neural.settings import NeuralMetric, NeuralSettings

type TextPair = tuple[str, str]
"""A reference text and a reply text, in that order."""
type Scores = dict[str, float]
type MetricModel = Callable[[Sequence[Any]], Sequence[Scores]]

FORMAT_VERSION = 2
"""Increment this when a metric's computation changes, to invalidate cached scores."""
MAX_BATCH_PAIRS = 256
MAX_BATCH_CLIPS = 16
"""The number of clips in a batch, which needs at most 300 MB if each is as long as a session."""
MIN_CLIP_DURATION_S = 0.1
"""The minimum duration of a clip that is passed to a model.

A shorter clip contains no syllable and is too short for the first layers of the models.
"""
MAX_CLASSIFIED_DURATION_S = 30
"""Clips are truncated to this duration, because a classifier's memory use is quadratic in it."""
MIN_MOS = 1.0
"""The lowest mean opinion score (MOS), which a silent clip gets."""
TEXT_METRICS = (NeuralMetric.METEOR, NeuralMetric.BERTSCORE, NeuralMetric.SIMILARITY)


class ModelError(PlatformError):
    """A metric's model failed. Completed scores are cached, so a retry resumes the work."""


class _ScoreRecord(pydantic.BaseModel, allow_inf_nan=False):
    """The cache entry with the scores of one input."""

    format_version: int
    metric: NeuralMetric
    model: str
    scores: Scores


class NeuralScorer:
    """Computes model-based metrics. Each metric method returns one value per input, in order.

    All values are None if the metric is not enabled, and `get_disabled_reason` explains why. An
    empty reply gets the worst value, so that it stays in the counts. Clips are 16 kHz and are
    consumed in batches: pass a generator, and its length as `clip_count` for the progress bar.
    """

    def __init__(
        self, settings: NeuralSettings, cache_directory: Path, progress: Progress = ignore_progress
    ) -> None:
        self.settings = settings
        self._cache = Cache(cache_directory, _ScoreRecord)
        self._progress = progress
        self._loaded_models: dict[NeuralMetric, MetricModel] = {}

    def get_disabled_reason(self, metric: NeuralMetric) -> str | None:
        """Return why `metric` is null, or None if it is enabled."""
        return self.settings.get_disabled_reason(metric)

    def compute_meteor(self, pairs: Sequence[TextPair]) -> list[float | None]:
        """Return the METEOR score of each pair, from 0 to 1."""
        return self._score_text_pairs(NeuralMetric.METEOR, pairs, "meteor")

    def compute_bert_score(
        self, pairs: Sequence[TextPair], rescaled: bool = True
    ) -> list[float | None]:
        """Return the BERTScore F1 of each pair. With `rescaled`, unrelated sentences score about 0.

        The raw and rescaled scores are cached together, so requesting both runs the model once.
        """
        return self._score_text_pairs(
            NeuralMetric.BERTSCORE, pairs, "rescaled" if rescaled else "f1"
        )

    def compute_similarity(self, pairs: Sequence[TextPair]) -> list[float | None]:
        """Return the cosine similarity of the embeddings of each pair's two texts."""
        return self._score_text_pairs(NeuralMetric.SIMILARITY, pairs, "cosine")

    def compute_dnsmos(self, clips: Iterable[Audio], clip_count: int = 0) -> list[float | None]:
        """Return the overall DNSMOS score of each clip, from 1 to 5."""
        clip_scores = self._score_clips(NeuralMetric.DNSMOS, clips, clip_count)
        return [
            None if scores is None else scores.get("overall", MIN_MOS) for scores in clip_scores
        ]

    def classify_emotions(self, clips: Iterable[Audio], clip_count: int = 0) -> list[Scores | None]:
        """Return each clip's probabilities by canonical emotion. Silence gets an empty dict."""
        return self._score_clips(NeuralMetric.EMOTION, map(_truncate_clip, clips), clip_count)

    def classify_dialects(self, clips: Iterable[Audio], clip_count: int = 0) -> list[Scores | None]:
        """Return each clip's probabilities by canonical dialect. Silence gets an empty dict."""
        return self._score_clips(NeuralMetric.DIALECT, map(_truncate_clip, clips), clip_count)

    def _score_text_pairs(
        self, metric: NeuralMetric, pairs: Sequence[TextPair], score_name: str
    ) -> list[float | None]:
        """Return each pair's `score_name`: 0 for an empty reply, None for an empty reference."""

        def hash_item(pair: TextPair) -> str | None:
            return compute_cache_key(*pair) if all(text.strip() for text in pair) else None

        pair_scores = self._score_items(metric, pairs, len(pairs), hash_item, MAX_BATCH_PAIRS)
        return [
            scores.get(score_name, 0.0) if scores is not None and reference.strip() else None
            for (reference, _), scores in zip(pairs, pair_scores, strict=True)
        ]

    def _score_clips(
        self, metric: NeuralMetric, clips: Iterable[Audio], clip_count: int
    ) -> list[Scores | None]:
        def hash_item(clip: Audio) -> str | None:
            is_audible = len(clip) >= MIN_CLIP_DURATION_S * SAMPLE_RATE_HZ and clip.any()
            return compute_audio_hash(to_pcm(clip)) if is_audible else None

        return list(self._score_items(metric, clips, clip_count, hash_item, MAX_BATCH_CLIPS))

    def _score_items[T](
        self,
        metric: NeuralMetric,
        items: Iterable[T],
        item_count: int,
        hash_item: Callable[[T], str | None],
        batch_size: int,
    ) -> Iterator[Scores | None]:
        """Yield the scores of each item from the cache or the model, or None if `metric` is
        disabled.

        An item for which `hash_item` returns None has nothing to score, and gets an empty dict.
        """
        if self.get_disabled_reason(metric):
            yield from (None for _ in (range(item_count) if item_count else items))
            return
        model = self.settings.models[metric]
        advance = self._progress(f"Computing {metric}", item_count)
        for batch in batched(items, batch_size, strict=False):
            hashes = map(hash_item, batch)
            keys = [
                item_hash and compute_cache_key(FORMAT_VERSION, metric, model, item_hash)
                for item_hash in hashes
            ]
            records = {key: self._cache.read(key) for key in keys if key}
            uncached = {
                key: item for key, item in zip(keys, batch, strict=True) if key and not records[key]
            }
            computed_records = zip(
                uncached, self._run_model(metric, list(uncached.values())), strict=True
            )
            records |= {
                key: self._cache.write_once(key, record) for key, record in computed_records
            }
            for key in keys:
                advance()
                yield cached.scores if key and (cached := records[key]) else {}

    def _run_model(self, metric: NeuralMetric, batch: Sequence[object]) -> list[_ScoreRecord]:
        """Run the model of `metric` on `batch`, loading the model if necessary."""
        if not batch:
            return []
        model = self.settings.models[metric]
        with _wrap_model_errors(metric, model):
            if metric not in self._loaded_models:
                # Only one model is loaded at a time, to limit GPU memory use.
                self._loaded_models.clear()
                self._loaded_models[metric] = _load_model(metric, self.settings)
            return [
                _ScoreRecord(
                    format_version=FORMAT_VERSION, metric=metric, model=model, scores=scores
                )
                for scores in self._loaded_models[metric](batch)
            ]


def check_models(settings: NeuralSettings, required: Iterable[NeuralMetric]) -> None:
    """Raise `ModelError` unless the model of each enabled metric in `required` loads and runs."""
    tone = np.sin(np.arange(SAMPLE_RATE_HZ, dtype=np.float32) / 10) / 10
    for metric in sorted(settings.models.keys() & set(required)):
        with _wrap_model_errors(metric, settings.models[metric]):
            _load_model(metric, settings)([("Yes.", "No.") if metric in TEXT_METRICS else tone])


def _truncate_clip(clip: Audio) -> Audio:
    """Return a copy of the start of `clip`, so that the full clip can be freed."""
    return clip[: MAX_CLASSIFIED_DURATION_S * SAMPLE_RATE_HZ].copy()


def _load_model(metric: NeuralMetric, settings: NeuralSettings) -> MetricModel:
    if metric is NeuralMetric.METEOR:
        from scoring.text.ngram_metrics import compute_meteor

        return lambda pairs: [{"meteor": compute_meteor(*pair)} for pair in pairs]

    import torch

    from scoring.neural import classifiers, dnsmos, semantic_similarity

    model, device = settings.models[metric], settings.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    match metric:
        case NeuralMetric.BERTSCORE:
            return semantic_similarity.BertScore(model, device)
        case NeuralMetric.SIMILARITY:
            return semantic_similarity.Similarity(model, device)
        case NeuralMetric.DNSMOS:
            return dnsmos.Dnsmos(device)
        case NeuralMetric.EMOTION | NeuralMetric.DIALECT:
            return classifiers.SpeechClassifier(metric, model, device)


@contextmanager
def _wrap_model_errors(metric: NeuralMetric, model: str) -> Iterator[None]:
    """Convert any exception from loading or running `model` to a `ModelError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        extra = "emotion2vec" if error.name == "funasr" else "models"
        raise ModelError(
            f"The metric {metric} needs {error.name}, which is not installed. In the project's "
            f"directory, run: pip install '.[{extra}]'"
        ) from error
    # The hub client, torch, ONNX Runtime and the model libraries have no more specific common
    # exception type.
    except Exception as error:
        raise ModelError(
            f"The metric {metric} cannot be computed with {model}: {' '.join(str(error).split())}\n"
            f"Check the options neural.models.{metric} and neural.device."
        ) from error
