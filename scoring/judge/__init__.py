"""The LLM judge: structured answers from a model behind an OpenAI-compatible endpoint."""

from scoring.judge.client import KEY_VARIABLE, Judge, JudgeError, Judgement, JudgeSettings
from scoring.judge.prompt import Question

__all__ = ["KEY_VARIABLE", "Judge", "JudgeError", "JudgeSettings", "Judgement", "Question"]
