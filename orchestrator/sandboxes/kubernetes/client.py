"""A minimal Kubernetes API client, and watchers that cache nodes, Jobs and pods.

Objects remain plain JSON. The official client's generated models would take a second to import, and
milliseconds to parse each of a pod's many updates.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from http import HTTPStatus
from typing import Any

from kubernetes import config
from kubernetes.client import ApiClient, Configuration
from kubernetes.client.exceptions import ApiException
from urllib3 import HTTPResponse, Retry
from urllib3.exceptions import HTTPError

from duplex_sim.errors import PlatformError
from orchestrator.sandboxes.kubernetes.labels import JOB_LABEL, OWNER_LABEL
from orchestrator.sandboxes.kubernetes.settings import ClusterSettings

log = logging.getLogger(__name__)

type KubernetesObject = dict[str, Any]
type ChangeListener = Callable[[KubernetesObject, bool], None]
"""A callback that receives a changed object, and whether the object was deleted."""

CALL_TIMEOUT_S = 20
WATCH_TIMEOUT_S = 300
"""The server ends a watch after this time, so a watch that lasts longer has lost its connection."""
WATCH_RETRY_INTERVAL_S = 2
MAX_CONNECTIONS = 40
RETRY_POLICY = Retry(
    5,
    connect=2,
    read=1,
    allowed_methods=None,
    status_forcelist=(409, 429, 500, 502, 503, 504),
    backoff_factor=0.2,
    raise_on_status=False,
)
"""The retry policy for all methods. The client's default never retries a POST or a PATCH.

Retrying them is safe here, because the platform chooses the object names. A busy server returns
429, and two creations that conflict on a ResourceQuota get 409.
"""
MAX_LOG_LINES = 200_000
"""The maximum number of log lines to request, so that the kubelet does not send lines that
`read_log_tail` would discard.
"""


class ResourceKind(StrEnum):
    """The API path of each resource type. `{}` is a placeholder for the namespace."""

    JOBS = "/apis/batch/v1/namespaces/{}/jobs"
    PODS = "/api/v1/namespaces/{}/pods"
    SECRETS = "/api/v1/namespaces/{}/secrets"
    EVENTS = "/api/v1/namespaces/{}/events"
    NODES = "/api/v1/nodes"
    ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class KubernetesApiError(PlatformError):
    """The API server returned an error status."""

    def __init__(self, response: HTTPResponse) -> None:
        try:
            body = response.json()
            message, reason = body["message"], body.get("reason")
        except ValueError, KeyError:
            message, reason = response.reason, None
        super().__init__(f"Kubernetes refused a request ({response.status}): {message}")
        self.status, self.reason = response.status, reason


class KubernetesApi:
    """Requests to the Kubernetes API in one namespace.

    Every call blocks and can raise `PlatformError`.
    """

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        configuration = Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
            else:
                path = os.environ.get("KUBECONFIG")
                config.load_kube_config(path, None, configuration)  # type: ignore[no-untyped-call]
        except config.ConfigException as error:
            raise PlatformError(
                f"There are no credentials for Kubernetes ({error}) Run in a pod that has a "
                "service account, or set KUBECONFIG."
            ) from error
        configuration.connection_pool_maxsize = MAX_CONNECTIONS
        configuration.retries = RETRY_POLICY
        self._client = ApiClient(configuration)

    def close(self) -> None:
        self._client.close()  # type: ignore[no-untyped-call]

    def create(self, kind: ResourceKind, body: KubernetesObject) -> KubernetesObject:
        return self._request_json("POST", kind, body=body)

    def create_if_absent(
        self, kind: ResourceKind, body: KubernetesObject
    ) -> KubernetesObject | None:
        """Create an object whose name is unique to the caller, and return it.

        Return None if it already exists, which happens if the response to an earlier attempt was
        lost.
        """
        try:
            return self.create(kind, body)
        except KubernetesApiError as error:
            if error.reason != "AlreadyExists":
                raise
            return None

    def list(self, kind: ResourceKind, **query: str) -> KubernetesObject:
        return self._request_json("GET", kind, None, **query)

    def patch(self, kind: ResourceKind, name: str, changes: KubernetesObject) -> None:
        self._request_json("PATCH", f"{kind}/{name}", body=changes)

    def delete(self, kind: ResourceKind, name: str) -> None:
        """Delete an object and its dependents. An object that does not exist is not an error."""
        try:
            self._request_json("DELETE", f"{kind}/{name}", propagationPolicy="Background")
        except KubernetesApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def read_log_tail(self, pod: str, container: str, max_bytes: int) -> bytes:
        tail = b""
        path = f"{ResourceKind.PODS}/{pod}/log"
        with self.open_request(
            "GET", path, container=container, tailLines=str(MAX_LOG_LINES)
        ) as response:
            for chunk in response.stream(2**20):
                tail = (tail + chunk)[-max_bytes:]
        return tail

    @contextmanager
    def open_request(
        self, method: str, path: str, body: KubernetesObject | None = None, **query: str
    ) -> Iterator[HTTPResponse]:
        content_subtype = "merge-patch+json" if method == "PATCH" else "json"
        request = self._client.param_serialize(
            method,
            path.format(self._namespace),
            query_params=list(query.items()),
            header_params={"Content-Type": f"application/{content_subtype}"},
            body=body,
            auth_settings=["BearerToken"],
        )
        timeouts = CALL_TIMEOUT_S, CALL_TIMEOUT_S + int(query.get("timeoutSeconds", 0))
        try:
            with self._client.call_api(*request, _request_timeout=timeouts).response as response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise KubernetesApiError(response)
                yield response
        except (HTTPError, ApiException) as error:
            raise PlatformError(f"Kubernetes cannot be reached: {error}") from error

    def _request_json(
        self, method: str, path: str, body: KubernetesObject | None = None, **query: str
    ) -> KubernetesObject:
        with self.open_request(method, path, body, **query) as response:
            result: KubernetesObject = response.json()
            return result


class ResourceWatcher:
    """A cache of all nodes, or of the platform's objects of one kind, which a thread
    keeps up to date.
    """

    def __init__(
        self, api: KubernetesApi, kind: ResourceKind, on_change: ChangeListener | None = None
    ) -> None:
        self.error_message: str | None = None
        """The error that interrupted the watch, or None while the cache is current."""
        self._api, self._kind, self._on_change = api, kind, on_change
        self._query = {} if kind is ResourceKind.NODES else {"labelSelector": OWNER_LABEL}
        self._objects_by_uid: dict[str, KubernetesObject] = {}
        self._closed = threading.Event()
        self._response: HTTPResponse | None = None
        resource_version = self._relist_objects()
        threading.Thread(
            target=self._watch_until_closed, args=(resource_version,), daemon=True
        ).start()

    def list_objects(self) -> list[KubernetesObject]:
        return list(self._objects_by_uid.values())

    def close(self) -> None:
        self._closed.set()
        if response := self._response:
            with suppress(OSError, ValueError, RuntimeError):
                response.shutdown()

    def _watch_until_closed(self, resource_version: str | None) -> None:
        while not self._closed.is_set():
            try:
                resource_version = self._stream_events(resource_version or self._relist_objects())
            except Exception as error:
                resource_version = None
                if not self._closed.wait(WATCH_RETRY_INTERVAL_S):
                    self.error_message = str(error)
                    log.warning(
                        "The watch on %s was interrupted: %s", self._kind.name.lower(), error
                    )

    def _relist_objects(self) -> str:
        """Replace the cache with a full listing, and return the listing's resource version."""
        listing = self._api.list(self._kind, **self._query)
        current_uids = {resource["metadata"]["uid"] for resource in listing["items"]}
        for uid in self._objects_by_uid.keys() - current_uids:
            self._apply_change(self._objects_by_uid[uid], True)
        for resource in listing["items"]:
            self._apply_change(resource, False)
        self.error_message = None
        return str(listing["metadata"]["resourceVersion"])

    def _stream_events(self, resource_version: str) -> str | None:
        """Apply watch events, and return the version to resume from, or None if that
        version has expired.
        """
        query = self._query | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": str(WATCH_TIMEOUT_S),
        }
        with self._api.open_request("GET", self._kind, None, **query) as self._response:
            for line in () if self._closed.is_set() else self._response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    self._closed.wait(WATCH_RETRY_INTERVAL_S)
                    return None
                resource_version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._apply_change(event["object"], event["type"] == "DELETED")
        return resource_version

    def _apply_change(self, resource: KubernetesObject, is_deleted: bool) -> None:
        resource["metadata"].pop("managedFields", None)
        if is_deleted:
            self._objects_by_uid.pop(resource["metadata"]["uid"], None)
        else:
            self._objects_by_uid[resource["metadata"]["uid"]] = resource
        if self._on_change:
            self._on_change(resource, is_deleted)


class ClusterClient:
    """An API client with watchers for nodes, Jobs and pods.

    The constructor blocks until each watcher has received its first listing of objects.
    """

    def __init__(self, settings: ClusterSettings) -> None:
        self.is_pid_limit_verified = False
        """Whether a canary pod has verified that the kubelet limits the number of processes."""
        self.settings = settings
        self.api = KubernetesApi(settings.namespace)
        self.pod_listeners: dict[str, ChangeListener] = {}
        """Listeners by Job name.

        Each is called in the watcher's thread when the Job's pod changes.
        """
        self._watchers: list[ResourceWatcher] = []
        try:
            self.nodes = self._start_watcher(ResourceKind.NODES)
            self.jobs = self._start_watcher(ResourceKind.JOBS)
            self._start_watcher(ResourceKind.PODS, self._notify_pod_listener)
        except PlatformError:
            self.close()
            raise

    @property
    def error_message(self) -> str | None:
        return next(
            (watcher.error_message for watcher in self._watchers if watcher.error_message), None
        )

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.close()
        self.api.close()

    def _start_watcher(
        self, kind: ResourceKind, on_change: ChangeListener | None = None
    ) -> ResourceWatcher:
        self._watchers.append(ResourceWatcher(self.api, kind, on_change))
        return self._watchers[-1]

    def _notify_pod_listener(self, pod: KubernetesObject, is_deleted: bool) -> None:
        if listener := self.pod_listeners.get(pod["metadata"]["labels"].get(JOB_LABEL)):
            listener(pod, is_deleted)
