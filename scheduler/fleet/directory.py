"""Which replicas serve each model name."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from headrace.scheduler.fleet.model_configs import Identity, differences
from headrace.scheduler.fleet.replica import HostedModel, Replica

_PoolKey = tuple[str, str | None]


@dataclass(frozen=True, slots=True)
class Conflict:
    """A replica that is left out of a model's pool, because it holds something else."""

    model: str
    replica: str
    settings: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"replica {self.replica} gets no requests for {self.model}: its config disagrees with "
            f"that of the replicas that do, in {', '.join(self.settings)}"
        )


class Directory:
    def __init__(self, configured: Collection[str]) -> None:
        """A configured model is served by its pools alone; any other, by whoever holds it."""
        self.configured = configured
        self._served: dict[_PoolKey, Identity] = {}
        self.hosts: dict[str, list[HostedModel]] = {name: [] for name in configured}
        """Every known name. Its list is empty while its replicas are down."""
        self.conflicts: list[Conflict] = []

    def rebuild(self, replicas: Iterable[Replica]) -> None:
        self.hosts = {name: [] for name in self.configured}
        self.conflicts = []
        pools: dict[_PoolKey, list[HostedModel]] = {}
        for replica in replicas:
            for name, pool, model in self._offers(replica):
                self.hosts.setdefault(name, [])
                if replica.up and not replica.draining:
                    pools.setdefault((name, pool), []).append(model)
        self._served = {key: self._prevailing(key, models) for key, models in pools.items()}
        for (name, pool), models in pools.items():
            for model in models:
                if settings := differences(model.identity, self._served[name, pool]):
                    self.conflicts.append(Conflict(name, model.replica.spec.name, tuple(settings)))
                else:
                    self.hosts[name].append(model)

    def _offers(self, replica: Replica) -> Iterator[tuple[str, str | None, HostedModel]]:
        memberships = replica.spec.memberships
        for name, membership in memberships.items():
            if model := replica.models.get(membership.model_name):
                # Two builds of a pool differ on purpose, and serve together while it moves.
                yield name, f"{membership.pool}@{model.build}", model
        claimed = {membership.model_name for membership in memberships.values()}
        for name, model in replica.models.items():
            if name not in claimed and name not in self.configured:
                yield name, None, model

    def _prevailing(self, key: _PoolKey, models: list[HostedModel]) -> Identity:
        """What most replicas hold. A tie goes to what is being served, then to the first."""
        votes = Counter(model.identity for model in models)
        return max(votes, key=lambda each: (votes[each], each == self._served.get(key)))
