"""Emotion and dialect classification of speech."""

import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from duplex_sim.audio import FULL_SCALE, SAMPLE_RATE_HZ, Audio
from scoring.neural.semantic_similarity import silence_transformers
from scoring.neural.settings import NeuralMetric
from scoring.text.labels import DIALECTS, EMOTIONS, normalize_label

Probabilities = Iterable[tuple[str, float]]
"""The (label, probability) pairs of one clip."""

MAX_BATCH_CLIPS = 8
TELESPEECH_LABELS = (
    *("cantonese", "kej", "mandarin", "min", "shanghainese", "zha", "sichuanese"),
    *("northeastern_mandarin", "zhg", "zhj", "henan_dialect", "zhu", "zhw", "zhx"),
)
"""The labels in the order of the model's outputs.

Dialects that TELEVAL does not name keep their codes.
"""


class SpeechClassifier:
    """An emotion or dialect classifier that returns probabilities by canonical label.

    `model` is TeleSpeech's ONNX file, an emotion2vec model, or any audio classifier that
    transformers can load.
    """

    def __init__(self, metric: NeuralMetric, model: str, device: str) -> None:
        self._expected_labels = EMOTIONS if metric is NeuralMetric.EMOTION else DIALECTS
        self._backend: _TeleSpeechBackend | _Emotion2VecBackend | _TransformersBackend
        if model.lower().endswith(".onnx"):
            self._backend = _TeleSpeechBackend(model)
        elif Path(model, "config.yaml").is_file() or model.startswith("emotion2vec/"):
            self._backend = _Emotion2VecBackend(model, device)
        else:
            self._backend = _TransformersBackend(model, device)

    def __call__(self, clips: Sequence[Audio]) -> list[dict[str, float]]:
        return [self._normalize_labels(probabilities) for probabilities in self._backend(clips)]

    def _normalize_labels(self, probabilities: Probabilities) -> dict[str, float]:
        """Sum `probabilities` by canonical label.

        Raise `ValueError` if the model has none of the labels that the metric expects.
        """
        by_label: dict[str, float] = defaultdict(float)
        for label, probability in probabilities:
            by_label[normalize_label(label)] += probability
        # Without this check, every agent would score 0 because the expected label is never
        # predicted.
        if not by_label.keys() & self._expected_labels.keys():
            raise ValueError(
                f"the model's labels are {', '.join(list(by_label)[:20]) or 'missing'}, but it "
                f"needs at least one of {', '.join(self._expected_labels)}."
            )
        return dict(by_label)


class _TransformersBackend:
    """The back end for audio classifiers that transformers loads."""

    def __init__(self, model: str, device: str) -> None:
        from transformers import AutoFeatureExtractor, AutoModelForAudioClassification

        silence_transformers()
        self._feature_extractor = AutoFeatureExtractor.from_pretrained(model)
        self._model, loading_info = AutoModelForAudioClassification.from_pretrained(
            model, dtype="float32", output_loading_info=True
        )
        # transformers initializes missing weights randomly. The masked_spec weight is ignored
        # because it is used only in training.
        if missing_weights := sorted(
            key for key in loading_info["missing_keys"] if "masked_spec" not in key
        ):
            raise ValueError(
                "the model is not an audio classifier, because it lacks weights such as "
                f"{missing_weights[0]}."
            )
        self._model.to(device)

    def __call__(self, clips: Sequence[Audio]) -> list[Probabilities]:
        # Padding changes the outputs of many models even with a mask, and a clip's score must not
        # depend on the other clips. A batch therefore has only clips whose features have the same
        # shape.
        inputs = [
            self._feature_extractor(clip, sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt")
            for clip in clips
        ]
        indices_by_shape = defaultdict(list)
        for index, features in enumerate(inputs):
            indices_by_shape[tuple(value.shape for value in features.values())].append(index)
        probabilities_by_clip: dict[int, list[float]] = {}
        for group in indices_by_shape.values():
            for batch_indices in batched(group, MAX_BATCH_CLIPS, strict=False):
                batch = {
                    name: torch.cat([inputs[index][name] for index in batch_indices]).to(
                        self._model.device
                    )
                    for name in inputs[0]
                }
                with torch.inference_mode():
                    rows = self._model(**batch).logits.softmax(-1).tolist()
                probabilities_by_clip |= dict(zip(batch_indices, rows, strict=True))
        labels = self._model.config.id2label
        return [
            [
                (labels[label_id], probability)
                for label_id, probability in enumerate(probabilities_by_clip[index])
            ]
            for index in range(len(clips))
        ]


class _Emotion2VecBackend:
    """The back end for emotion2vec models, which FunASR loads."""

    def __init__(self, model: str, device: str) -> None:
        from huggingface_hub import snapshot_download

        with _suppress_funasr_output():
            import funasr

        model_directory = Path(model if Path(model).is_dir() else snapshot_download(model))
        # Without this file, FunASR would continue with random weights.
        if not (model_directory / "model.pt").is_file():
            raise ValueError("the model directory has no model.pt.")
        with _suppress_funasr_output():
            self._model = funasr.AutoModel(
                model=str(model_directory),
                hub="hf",
                device=device,
                ncpu=torch.get_num_threads(),
                disable_update=True,
                disable_pbar=True,
            )

    def __call__(self, clips: Sequence[Audio]) -> Iterator[Probabilities]:
        for clip in clips:
            [result] = self._model.generate(clip, granularity="utterance", extract_embedding=False)
            yield zip(result["labels"], result["scores"], strict=True)


@contextmanager
def _suppress_funasr_output() -> Iterator[None]:
    """Suppress FunASR's output.

    FunASR prints to stdout, and enables verbose logging for the whole process unless the root
    logger already has a handler.
    """
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.root.removeHandler(handler)


class _TeleSpeechBackend:
    """The back end for Tele-AI's TeleSpeech-DialectIdentify, which is published only as ONNX."""

    def __init__(self, file: str) -> None:
        import onnxruntime

        self._session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def __call__(self, clips: Sequence[Audio]) -> Iterator[Probabilities]:
        for clip in clips:
            [logits] = self._session.run(["labels"], {"feats": _compute_mfccs(clip)[np.newaxis]})
            yield zip(TELESPEECH_LABELS, torch.tensor(logits[0]).softmax(-1).tolist(), strict=True)


def _compute_mfccs(clip: Audio) -> Audio:
    """Return the Kaldi MFCCs of `clip`, with the settings of TELEVAL's evaluator."""
    import kaldi_native_fbank  # type: ignore[import-untyped, import-not-found, unused-ignore]

    options = kaldi_native_fbank.MfccOptions()
    options.frame_opts.dither = 0
    options.frame_opts.snip_edges = False
    options.use_energy = False
    options.num_ceps = options.mel_opts.num_bins = 40
    options.mel_opts.low_freq, options.mel_opts.high_freq = 40, -200
    extractor = kaldi_native_fbank.OnlineMfcc(options)
    extractor.accept_waveform(SAMPLE_RATE_HZ, (clip * FULL_SCALE).tolist())
    extractor.input_finished()
    return np.array(
        [extractor.get_frame(index) for index in range(extractor.num_frames_ready)], np.float32
    )
