"""The judge client, which sends questions concurrently and caches every prompt and reply."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import pydantic

from duplex_sim.errors import PlatformError
from scoring.common.cache import Cache, compute_audio_hash, compute_cache_key
from scoring.common.request_metrics import INVALID_REPLIES
from scoring.endpoint import (
    BaseUrl,
    Endpoint,
    EndpointAccessError,
    EndpointError,
    OutageError,
    RequestRejectedError,
    RetryPolicy,
    run_in_background,
)
from scoring.judge.chat import ChatAttempt, ChatClient
from scoring.judge.prompt import JudgePrompt, Question, format_reminder

KEY_VARIABLE = "ARENA_JUDGE_API_KEY"
FORMAT_VERSION = 1

MAX_ATTEMPTS_PER_QUESTION = 3
"""The number of times that a question is sent while the replies violate the schema.

A model that fails three times rarely succeeds on a fourth attempt.
"""
MAX_CONSECUTIVE_OUTAGES = 3
"""The number of consecutive `OutageError`s after which the server is considered down.

Each has exhausted its retries. A single one may come from a question that crashes the server.
"""
MAX_CONSECUTIVE_FAILURES = 25
"""The number of consecutive failed questions after which the judge is considered unusable."""
CHECK_TIMEOUT_S = 60
"""The timeout of `Judge.check`. It is short because the prompt is small and a user is waiting."""
MAX_REPORTED_CAUSES = 3
MAX_CONCURRENCY = 512
"""The maximum number of concurrent requests.

Each uses a socket, and a process is commonly limited to 1,024 open files.
"""


class JudgeError(PlatformError):
    """Some judgements are missing. The others are cached, so calling again resumes the work."""


class JudgeSettings(pydantic.BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """The endpoint and model of an LLM judge, and its maximum number of concurrent requests."""

    url: BaseUrl
    model: str = pydantic.Field(min_length=1)
    concurrency: int = pydantic.Field(default=8, ge=1, le=MAX_CONCURRENCY)


@dataclass(frozen=True)
class Judgement[ReplyT: pydantic.BaseModel]:
    """The judge's parsed reply to one question."""

    reply: ReplyT
    key: str
    """The cache key. The full record is `<key>.json` in the judge's cache directory."""


class _JudgementRecord(pydantic.BaseModel):
    """The cache entry of one question: its prompt and every raw reply."""

    format_version: int
    model: str
    system: str
    user: str
    audio_sha256: list[str]
    attempts: list[ChatAttempt]
    refusal: str | None = None
    """The error message, if the server rejected the most recent request."""

    @property
    def key(self) -> str:
        return compute_cache_key(
            self.format_version, self.model, self.system, self.user, *self.audio_sha256
        )


class _InvalidRepliesError(EndpointError):
    """None of the model's replies to a question matched the schema."""


@dataclass
class _BatchState[ReplyT: pydantic.BaseModel]:
    """The state of one `Judge.ask_all` call. Only the calling thread accesses it."""

    on_progress: Callable[[], None]
    accepts_invalid: bool
    """Whether a question whose replies all violate the schema gets None instead of failing."""
    replies: dict[str, ReplyT | None] = field(default_factory=dict)
    in_flight: dict[Future[ReplyT], str] = field(default_factory=dict)
    unanswered: Counter[str] = field(default_factory=Counter)
    """For each cache key that has no reply yet, the number of questions with that key."""
    error_counts: Counter[str] = field(default_factory=Counter)
    """The number of failed questions for each error message."""
    example_keys: dict[str, str] = field(default_factory=dict)
    """The cache key of one failed question for each question-specific error message."""
    consecutive_failures: int = 0
    consecutive_outages: int = 0
    is_aborted: bool = False

    @property
    def is_server_down(self) -> bool:
        """Whether the server is considered down, so that requests in flight are abandoned."""
        return self.consecutive_outages >= MAX_CONSECUTIVE_OUTAGES

    def record_reply(self, key: str, reply: ReplyT | None) -> None:
        """Store `reply`, and report progress once for each question that has the cache `key`."""
        self.replies[key] = reply
        for _ in range(self.unanswered.pop(key)):
            self.on_progress()

    def collect_results(self) -> None:
        """Wait for at least one request in flight to finish, and record the results."""
        for future in wait(self.in_flight, return_when=FIRST_COMPLETED).done:
            key = self.in_flight.pop(future)
            try:
                is_invalid = isinstance(future.exception(), _InvalidRepliesError)
                reply = None if is_invalid and self.accepts_invalid else future.result()
            except EndpointError as error:
                self._record_failure(key, error)
            else:
                self.consecutive_failures = self.consecutive_outages = 0
                self.record_reply(key, reply)

    def _record_failure(self, key: str, error: EndpointError) -> None:
        """Count `error`, and abort the batch if further requests are unlikely to succeed."""
        self.error_counts[str(error)] += 1
        if isinstance(error, RequestRejectedError | _InvalidRepliesError):
            self.example_keys.setdefault(str(error), key)
        self.consecutive_failures += 1
        self.consecutive_outages += isinstance(error, OutageError)
        self.is_aborted |= (
            isinstance(error, EndpointAccessError)
            or self.is_server_down
            or self.consecutive_failures >= MAX_CONSECUTIVE_FAILURES
        )

    def format_error(self, question_count: int, cache_directory: Path) -> str:
        """Return the `JudgeError` message, with the most frequent causes of missing judgements."""
        lines = [f"{self.unanswered.total():,} of {question_count:,} judgements are missing."]
        for cause, count in self.error_counts.most_common(MAX_REPORTED_CAUSES):
            example = (
                f" See {cache_directory / self.example_keys[cause]}.json"
                if cause in self.example_keys
                else ""
            )
            lines.append(f"{count:,} × {cause}{example}")
        if skipped_count := len(self.unanswered) - self.error_counts.total():
            lines.append(f"{skipped_count:,} were skipped after these errors.")
        lines.append("Completed judgements are cached. Run the same command again to resume.")
        return "\n".join(lines)


class Judge:
    """A client for an LLM judge that caches its judgements in `cache_directory`."""

    def __init__(
        self,
        settings: JudgeSettings,
        cache_directory: Path,
        retry_policy: RetryPolicy | None = None,
    ) -> None:
        self.settings = settings
        self._cache = Cache(cache_directory, _JudgementRecord)
        self._retry_policy = retry_policy or RetryPolicy()
        self._chat = ChatClient(settings.model)

    def check(self) -> None:
        """Raise `JudgeError` unless the model replies with any text. The reply is never cached."""
        timeout_s = min(CHECK_TIMEOUT_S, self._retry_policy.reply_timeout_s)
        try:
            with self._create_endpoint(
                replace(self._retry_policy, reply_timeout_s=timeout_s)
            ) as endpoint:
                self._chat.send_prompt(endpoint, JudgePrompt.create_health_check())
        except EndpointError as error:
            raise JudgeError(f"The judge {self.settings.model} cannot be used: {error}") from None

    def ask_all[ReplyT: pydantic.BaseModel](
        self,
        questions: Iterable[Question],
        reply_type: type[ReplyT],
        on_progress: Callable[[], None] | None = None,
    ) -> list[Judgement[ReplyT]]:
        """Return one judgement per question, in order, or raise `JudgeError` if any is missing.

        `on_progress` is called on the calling thread, once for each answered question.
        """
        answers = self._collect_replies(questions, reply_type, on_progress, accepts_invalid=False)
        return [Judgement(reply, key) for key, reply in answers if reply is not None]

    def ask_all_allowing_invalid[ReplyT: pydantic.BaseModel](
        self,
        questions: Iterable[Question],
        reply_type: type[ReplyT],
        on_progress: Callable[[], None] | None = None,
    ) -> list[tuple[str, ReplyT | None]]:
        """Return the cache key and the reply of each question, for an audit of the judge itself.

        Unlike in `ask_all`, a question whose replies all violate the schema gets the reply None.
        That result is final, so resuming does not give the judge more attempts.
        """
        return self._collect_replies(questions, reply_type, on_progress, accepts_invalid=True)

    def _collect_replies[ReplyT: pydantic.BaseModel](
        self,
        questions: Iterable[Question],
        reply_type: type[ReplyT],
        on_progress: Callable[[], None] | None,
        accepts_invalid: bool,
    ) -> list[tuple[str, ReplyT | None]]:
        """Return the cache key and the reply of each question, requesting those not yet cached."""
        keys = []
        batch: _BatchState[ReplyT] = _BatchState(on_progress or (lambda: None), accepts_invalid)
        with ExitStack() as stack:
            get_endpoint = cache(
                lambda: stack.enter_context(self._create_endpoint(self._retry_policy))
            )
            for question in questions:
                prompt = JudgePrompt.from_question(question, reply_type)
                record = self._load_record(prompt)
                keys.append(key := record.key)
                batch.unanswered[key] += 1
                if batch.unanswered[key] > 1:
                    continue
                reply = batch.replies.get(key)
                if reply is None and record.attempts:
                    reply = record.attempts[-1].parse_reply(reply_type)
                max_attempts = MAX_ATTEMPTS_PER_QUESTION - (
                    len(record.attempts) if accepts_invalid else 0
                )
                if reply is not None or max_attempts <= 0:
                    batch.record_reply(key, reply)
                elif not batch.is_aborted:
                    request_reply = partial(
                        self._request_reply,
                        get_endpoint(),
                        prompt,
                        record,
                        reply_type,
                        max_attempts,
                    )
                    batch.in_flight[run_in_background(request_reply)] = key
                    if len(batch.in_flight) >= self.settings.concurrency:
                        batch.collect_results()
            while batch.in_flight and not batch.is_server_down:
                batch.collect_results()
        if batch.unanswered:
            raise JudgeError(batch.format_error(len(keys), self._cache.directory))
        return [(key, batch.replies[key]) for key in keys]

    def _create_endpoint(self, retry_policy: RetryPolicy) -> Endpoint:
        return Endpoint(self.settings.url, KEY_VARIABLE, retry_policy)

    def _load_record(self, prompt: JudgePrompt) -> _JudgementRecord:
        """Return the cached record of `prompt`, or a new record without attempts."""
        new_record = _JudgementRecord(
            format_version=FORMAT_VERSION,
            model=self.settings.model,
            system=prompt.system,
            user=prompt.user,
            audio_sha256=[compute_audio_hash(pcm) for pcm in prompt.audio],
            attempts=[],
        )
        return self._cache.read(new_record.key) or new_record

    def _request_reply[ReplyT: pydantic.BaseModel](
        self,
        endpoint: Endpoint,
        prompt: JudgePrompt,
        record: _JudgementRecord,
        reply_type: type[ReplyT],
        max_attempts: int,
    ) -> ReplyT:
        """Send `prompt` up to `max_attempts` times until a reply is valid, caching each attempt."""
        for _ in range(max_attempts):
            # Attempts are numbered across runs, so that resuming does not repeat a prompt that has
            # already failed.
            reminder = format_reminder(len(record.attempts) + 1, reply_type)
            try:
                attempt = self._chat.send_prompt(endpoint, prompt, reminder)
            except RequestRejectedError as error:
                record.refusal = str(error)
                self._cache.write(record.key, record)
                raise
            record.refusal = None
            record.attempts.append(attempt)
            self._cache.write(record.key, record)
            if (reply := attempt.parse_reply(reply_type)) is not None:
                return reply
            INVALID_REPLIES.inc()
        raise _InvalidRepliesError(
            f"{self.settings.model} returned {MAX_ATTEMPTS_PER_QUESTION} replies that do not match "
            "the schema. If this persists, choose a more capable model."
        )
