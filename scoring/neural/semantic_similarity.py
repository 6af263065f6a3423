"""Semantic similarity between a reply and a reference: BERTScore and embedding cosine."""

import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import PurePath

MAX_BATCH_TEXTS = 32
MAX_TOKENS = 512
"""The token count to which a text is truncated, which bounds the memory for one long reply.

It is BERT's limit, about 400 words.
"""


class BertScore:
    """Returns the raw and baseline-rescaled BERTScore F1 of (reference, reply) pairs."""

    def __init__(self, model: str, device: str) -> None:
        from bert_score import BERTScorer
        from bert_score.utils import model2layers
        from transformers import AutoTokenizer, GPT2Tokenizer, RobertaTokenizer

        silence_transformers()
        # bert-score looks up the tuned layer and the baseline by the names that models had in 2020.
        parts = PurePath(model).parts
        name = next(
            (
                candidate
                for candidate in ("/".join(parts[-2:]), parts[-1])
                if candidate in model2layers
            ),
            None,
        )
        if name is None:
            raise ValueError(
                "bert-score has no layer and baseline for this model. Choose a model that it "
                "lists, such as roberta-large. A local model directory must have the model's name."
            )
        self._scorer = BERTScorer(
            model,
            model2layers[name],
            device=device,
            lang="en",
            baseline_path=str(resources.files("bert_score") / f"rescale_baseline/en/{name}.tsv"),
        )
        # bert-score requests a prefix space from these tokenizers in a way that transformers 5
        # ignores. It also truncates at model_max_length, which is unbounded for some models, such
        # as DeBERTa.
        tokenizer = self._scorer._tokenizer
        if isinstance(tokenizer, GPT2Tokenizer | RobertaTokenizer):
            tokenizer = AutoTokenizer.from_pretrained(model, add_prefix_space=True)
        tokenizer.model_max_length = min(tokenizer.model_max_length, MAX_TOKENS)
        self._scorer._tokenizer = tokenizer
        # bert-score triggers a torch warning about a non-writable array that it only reads.
        with warnings.catch_warnings(action="ignore"):
            self._baseline = float(self._scorer.baseline_vals[2])

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[dict[str, float]]:
        references, replies = map(list, zip(*pairs, strict=True))
        *_, scores = self._scorer.score(replies, references, batch_size=MAX_BATCH_TEXTS)
        return [
            {"f1": f1, "rescaled": (f1 - self._baseline) / (1 - self._baseline)}
            for f1 in scores.tolist()
        ]


class Similarity:
    """Returns the cosine similarity of the sentence embeddings of (reference, reply) pairs."""

    def __init__(self, model: str, device: str) -> None:
        from sentence_transformers import SentenceTransformer

        silence_transformers()
        self._model = SentenceTransformer(model, device=device, model_kwargs={"dtype": "float32"})
        self._model.max_seq_length = min(self._model.max_seq_length or MAX_TOKENS, MAX_TOKENS)

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[dict[str, float]]:
        vectors = self._model.encode(
            [text for pair in pairs for text in pair],
            batch_size=MAX_BATCH_TEXTS,
            normalize_embeddings=True,
            show_progress_bar=False,
        )
        return [{"cosine": cosine} for cosine in (vectors[::2] * vectors[1::2]).sum(1).tolist()]


def silence_transformers() -> None:
    """Disable the progress bars and logs of transformers, which would corrupt the CLI's output."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
