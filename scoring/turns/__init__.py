"""The code that turn-based suites share: dialogues, answers, grading, rubrics and outputs."""
