"""Settings that select the model-based metrics to compute, and the model of each."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

import pydantic

from scoring.suite import CommaSeparated

_METRIC_NAMES_ADAPTER: pydantic.TypeAdapter[tuple[str, ...]] = pydantic.TypeAdapter(
    CommaSeparated[str]
)


class NeuralMetric(StrEnum):
    """A metric that needs a model."""

    METEOR = "meteor"
    BERTSCORE = "bertscore"
    SIMILARITY = "similarity"
    DNSMOS = "dnsmos"
    EMOTION = "emotion"
    DIALECT = "dialect"


DEFAULT_MODELS = {
    NeuralMetric.METEOR: "wordnet-3.0",
    NeuralMetric.BERTSCORE: "google-bert/bert-base-uncased",
    NeuralMetric.SIMILARITY: "Qwen/Qwen3-Embedding-0.6B",
    NeuralMetric.DNSMOS: "dnsmos-p835",
    NeuralMetric.EMOTION: "emotion2vec/emotion2vec_plus_large",
}
"""The models that the published results used.

Users must download TELEVAL's dialect classifier themselves, so that metric has no default.
"""

FIXED_MODEL_METRICS = (NeuralMetric.METEOR, NeuralMetric.DNSMOS)
"""The metrics whose model is part of their definition and cannot be replaced."""


class NeuralSettings(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The `neural` option of a suite.

    It also accepts the key `metrics`: the metrics to compute with their default models, or `all`.
    """

    models: dict[NeuralMetric, Annotated[str, pydantic.Field(min_length=1)]] = {}
    """The model of each enabled metric. Other metrics are not computed, whatever is installed."""
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_in_defaults(cls, raw_settings: Any) -> Any:
        """Replace the `metrics` key with the default model of each metric that it names."""
        if not isinstance(raw_settings, dict) or "metrics" not in raw_settings:
            return raw_settings
        raw_settings = dict(raw_settings)
        names, models = (
            _METRIC_NAMES_ADAPTER.validate_python(raw_settings.pop("metrics")),
            raw_settings.get("models", {}),
        )
        if not isinstance(models, dict):
            return raw_settings
        for name in map(str.lower, names):
            if name not in (*NeuralMetric, "all"):
                raise ValueError(
                    f"the metric {name} is unknown. Choose from {', '.join(NeuralMetric)}, all"
                )
            if name not in (*DEFAULT_MODELS, *models, "all"):
                raise ValueError(f"{name} has no default model. Set one with neural.models.{name}")
            models = {
                metric: model for metric, model in DEFAULT_MODELS.items() if name in (metric, "all")
            } | models
        return raw_settings | {"models": dict(sorted(models.items()))}

    @pydantic.model_validator(mode="after")
    def _validate_fixed_models(self) -> Self:
        for metric in FIXED_MODEL_METRICS:
            if self.models.get(metric) not in (None, DEFAULT_MODELS[metric]):
                raise ValueError(
                    f"{metric} always uses {DEFAULT_MODELS[metric]}, so its model cannot be changed"
                )
        return self

    def get_disabled_reason(self, metric: NeuralMetric) -> str | None:
        """Return why `metric` is null, or None if it is enabled."""
        if metric in self.models:
            return None
        option = f"metrics={metric}" if metric in DEFAULT_MODELS else f"models.{metric}=MODEL"
        return f"it needs a model: pass --set neural.{option} to this command or to arena rescore"
