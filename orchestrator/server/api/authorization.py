"""Authentication, role checks and rate limits for routes.

Every route declares exactly one `AccessRule`, usually through one of the `...Caller` dependencies
at the end of this module.
"""

import hmac
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import SlidingWindowCounterRateLimiter

from orchestrator.server.model.enums import CredentialKind, UserRole
from orchestrator.server.model.errors import ForbiddenError, NotLoggedInError, TooManyRequestsError
from orchestrator.server.model.specs import SLUG_PATTERN
from orchestrator.server.services import accounts
from orchestrator.server.store import ANONYMOUS_CALLER, Caller, Store

SESSION_COOKIE = "arena_session"
CSRF_HEADER = "X-CSRF-Token"
MAX_INVALID_SECRETS_PER_MINUTE = 30
"""The rate limit on failed authentications from one client address."""
MAX_SLOW_REQUESTS_PER_TEAM = 16
"""The maximum number of concurrent chunk uploads and submission requests of one team."""
MAX_RECORD_ID = 2**31 - 1

_bearer_scheme = HTTPBearer(auto_error=False)


class RequestThrottle:
    """Rate limits and concurrency limits, which each server process counts in its own memory."""

    def __init__(self) -> None:
        self._limiter = SlidingWindowCounterRateLimiter(MemoryStorage())
        self._semaphores_by_team: dict[int | None, threading.Semaphore] = {}

    @contextmanager
    def limit_slow_requests(self, caller: Caller) -> Iterator[None]:
        """Hold one of the team's slots for slow requests, or raise `TooManyRequestsError`.

        Uploads hold memory and wait for locks. Without this limit, one team could occupy the
        threads that all other callers need.
        """
        semaphore = self._semaphores_by_team.setdefault(
            caller.team_id, threading.Semaphore(MAX_SLOW_REQUESTS_PER_TEAM)
        )
        if not semaphore.acquire(blocking=False):
            raise TooManyRequestsError(
                f"A team may send at most {MAX_SLOW_REQUESTS_PER_TEAM} chunk or submission "
                "requests concurrently. Wait for one to finish and try again."
            )
        try:
            yield
        finally:
            semaphore.release()

    def count_request(self, max_per_minute: int, *key: str) -> None:
        """Count a request for `key`, and raise `TooManyRequestsError` above `max_per_minute`."""
        if not self._limiter.hit(RateLimitItemPerMinute(max_per_minute), *key):
            raise TooManyRequestsError(
                f"Too many requests: the limit is {max_per_minute} per minute. "
                "Wait a minute and try again."
            )


async def _get_store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


StoreDependency = Annotated[Store, Depends(_get_store)]


def get_client_address(request: Request) -> str:
    """Return the IP address of the client, or an empty string if it is unknown."""
    return request.client.host if request.client else ""


@dataclass(frozen=True)
class AccessRule:
    """A route dependency that identifies the caller, applies the rate limit and checks the role.

    If `roles` contains None, the route also accepts anonymous callers.
    """

    roles: tuple[UserRole | None, ...]

    def __call__(
        self,
        request: Request,
        store: StoreDependency,
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer_scheme)],
    ) -> Caller:
        caller = request.state.caller = _identify_caller(request, store, bearer, None in self.roles)
        rate_limit_key = f"user {caller.user_id}" if caller.user_id else get_client_address(request)
        request.app.state.throttle.count_request(store.settings.requests_per_minute, rate_limit_key)
        if caller.role in self.roles:
            return caller
        if caller.role is None:
            raise NotLoggedInError("This request requires authentication. Log in first.")
        allowed_roles = " or ".join(role for role in self.roles if role)
        raise ForbiddenError(
            f"The role {caller.role} may not do this. It requires the role {allowed_roles}."
        )


def _identify_caller(
    request: Request, store: Store, bearer: HTTPAuthorizationCredentials | None, is_public: bool
) -> Caller:
    """Return the caller that the bearer token or the session cookie authenticates.

    `is_public` is whether the route accepts anonymous callers. An invalid session gives the
    anonymous caller. A request that uses a cookie and changes data must have the session's CSRF
    token. Without that token, the request is anonymous if `is_public` is true, and raises
    `ForbiddenError` otherwise.
    """
    cookie = request.cookies.get(SESSION_COOKIE)
    if bearer:
        with store.begin_read(ANONYMOUS_CALLER) as tx:
            return accounts.authenticate_caller(tx, bearer.credentials, CredentialKind.TOKEN)
    if cookie is None:
        return ANONYMOUS_CALLER
    expected_csrf_token = accounts.compute_csrf_token(cookie)
    received_csrf_token = request.headers.get(CSRF_HEADER, "")
    if request.method not in ("GET", "HEAD") and not hmac.compare_digest(
        received_csrf_token.encode(), expected_csrf_token.encode()
    ):
        if is_public:
            return ANONYMOUS_CALLER
        raise ForbiddenError(
            f"The header {CSRF_HEADER} is missing or does not match the session. Reload the page."
        )
    try:
        with store.begin_read(ANONYMOUS_CALLER) as tx:
            caller = accounts.authenticate_caller(tx, cookie, CredentialKind.SESSION)
    except NotLoggedInError:
        return ANONYMOUS_CALLER
    request.state.csrf_token = expected_csrf_token
    return caller


AnyCaller = Annotated[Caller, Depends(AccessRule((None, *UserRole)))]
AuthenticatedCaller = Annotated[Caller, Depends(AccessRule(tuple(UserRole)))]
SubmitterCaller = Annotated[Caller, Depends(AccessRule((UserRole.TEAM, UserRole.ORGANISER)))]
OperatorCaller = Annotated[Caller, Depends(AccessRule((UserRole.OPS, UserRole.ORGANISER)))]
OrganiserCaller = Annotated[Caller, Depends(AccessRule((UserRole.ORGANISER,)))]

# These parameters are constrained because the databases reject larger integers and some characters.
RecordId = Annotated[int, Path(ge=1, le=MAX_RECORD_ID)]
RoundId = Annotated[str, Path(pattern=SLUG_PATTERN)]
OptionalRecordId = Annotated[int | None, Query(ge=1, le=MAX_RECORD_ID)]
OptionalRoundId = Annotated[str | None, Query(pattern=SLUG_PATTERN)]
PageLimit = Annotated[int, Query(ge=1, le=1000)]
