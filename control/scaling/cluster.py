"""A pool's Deployment, the Lease on the right to scale it, and the ConfigMap of weights."""

import secrets
import socket
import statistics
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from lightkube import ApiError, AsyncClient
from lightkube.models.coordination_v1 import LeaseSpec
from lightkube.models.core_v1 import PodCondition
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.apps_v1 import Deployment
from lightkube.resources.coordination_v1 import Lease
from lightkube.resources.core_v1 import ConfigMap, Pod
from lightkube.types import PatchType

from headrace.control.scaling.autoscaler import Size
from headrace.scheduler.policy.weights import Weights

LEASE_S = 15

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_STUCK_AFTER_S = 30  # until then, a node may be on its way
_MEASURED_STARTS = 5


class ClusterPool:
    def __init__(self, client: AsyncClient, namespace: str | None, deployment: str) -> None:
        self.scheduled = 0
        self._client = client
        self._namespace = namespace
        self._name = deployment
        self._pods: list[Pod] = []
        self._asked = 0

    async def size(self) -> Size:
        scale = await self._client.get(Deployment.Scale, self._name, namespace=self._namespace)
        labels = dict(
            each.split("=", 1) for each in scale.status.selector.split(",") if "=" in each
        )
        listed = self._client.list(Pod, namespace=self._namespace, labels=labels)
        self._pods = [pod async for pod in listed if not pod.metadata.deletionTimestamp]
        self._asked = scale.spec.replicas or 0
        self.scheduled = sum(bool(pod.spec.nodeName) for pod in self._pods)
        stuck = sum(map(_is_stuck, self._pods))
        newest = sorted(self._pods, key=lambda pod: pod.metadata.creationTimestamp, reverse=True)
        starts = [took_s for pod in newest if (took_s := _startup_s(pod)) is not None]
        if starts:
            return Size(self._asked, stuck, statistics.median(starts[:_MEASURED_STARTS]))
        return Size(self._asked, stuck)

    async def scale(self, replicas: int, loads: Mapping[str, int]) -> None:
        """Kubernetes removes pods that are not ready first, and then the cheapest to delete."""
        if replicas < self._asked:
            by_load = sorted(
                self._pods, key=lambda pod: (_is_ready(pod), loads.get(pod.metadata.name, 0))
            )
            for rank, pod in enumerate(by_load):
                cost = "-1" if rank < self._asked - replicas else None
                if (pod.metadata.annotations or {}).get(_DELETION_COST) != cost:
                    change = {"metadata": {"annotations": {_DELETION_COST: cost}}}
                    await self._client.patch(
                        Pod,
                        pod.metadata.name,
                        change,
                        namespace=self._namespace,
                        patch_type=PatchType.MERGE,
                    )
        await self._client.patch(
            Deployment.Scale,
            self._name,
            {"spec": {"replicas": replicas}},
            namespace=self._namespace,
            patch_type=PatchType.MERGE,
        )


class WriterLease:
    """Another's has expired once we have seen it unchanged for its term, whatever its clock."""

    def __init__(self, client: AsyncClient, name: str) -> None:
        self.holder = ""
        self._client = client
        self._name = name
        self._us = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._seen: tuple[str, float] | None = None

    async def hold(self, now_s: float) -> bool:
        spec = LeaseSpec(
            holderIdentity=self._us,
            leaseDurationSeconds=LEASE_S,
            renewTime=datetime.now(UTC).replace(microsecond=1),
        )
        try:
            lease = await self._client.get(Lease, self._name)
        except ApiError as error:
            if error.status.code != 404:
                raise
            await self._client.create(Lease(metadata=ObjectMeta(name=self._name), spec=spec))
            return True
        self.holder = (lease.spec and lease.spec.holderIdentity) or self._us
        if not self._seen or self._seen[0] != lease.metadata.resourceVersion:
            self._seen = lease.metadata.resourceVersion, now_s
        if self.holder != self._us and now_s - self._seen[1] < LEASE_S:
            return False
        # This fails if anyone has written it since we read it.
        await self._client.replace(Lease(metadata=lease.metadata, spec=spec))
        return True


async def publish_weights(client: AsyncClient, name: str, weights: Weights) -> None:
    change = {"data": {"weights.json": weights.model_dump_json()}}
    await client.patch(ConfigMap, name, change, patch_type=PatchType.MERGE)


def _condition(pod: Pod, kind: str) -> PodCondition | None:
    return next((each for each in pod.status.conditions or () if each.type == kind), None)


def _is_ready(pod: Pod) -> bool:
    return bool((ready := _condition(pod, "Ready")) and ready.status == "True")


def _is_stuck(pod: Pod) -> bool:
    placed = _condition(pod, "PodScheduled")
    if not placed or placed.reason != "Unschedulable":
        return False
    since = placed.lastTransitionTime or pod.metadata.creationTimestamp
    return bool(time.time() - since.timestamp() > _STUCK_AFTER_S)


def _startup_s(pod: Pod) -> float | None:
    """One that has been restarted became ready long after it first started."""
    ready = _condition(pod, "Ready")
    restarts = sum(each.restartCount for each in pod.status.containerStatuses or ())
    if restarts or not (ready and _is_ready(pod) and ready.lastTransitionTime):
        return None
    took_s: float = (ready.lastTransitionTime - pod.metadata.creationTimestamp).total_seconds()
    return took_s if took_s < 1800 else None
