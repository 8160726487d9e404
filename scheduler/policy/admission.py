"""The requests that wait in the gateway, and the order in which they are offered a replica.

First those that can still meet their objectives, then the late, then background work. Within each
tier, tenants take turns by the prompt tokens that they have been served (start-time fair queueing),
and a tenant's own requests go oldest first.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping

from headrace.scheduler.policy.jobs import Job

Jobs = dict[Job, None]


def tier_of(job: Job) -> int:
    return 2 if job.priority == "background" else int(job.late)


class Waiting:
    def __init__(self, shares: Mapping[str, float]) -> None:
        self.count = 0
        self.shares = shares
        self._tiers: list[dict[str, Jobs]] = [{}, {}, {}]
        self._served: dict[str, float] = {}

    def __iter__(self) -> Iterator[Job]:
        return (job for tier in self._tiers for line in tier.values() for job in line)

    def ahead_of(self, job: Job) -> bool:
        return any(self._tiers[: tier_of(job) + 1])

    def add(self, job: Job) -> None:
        if job.tenant not in self._served:  # a tenant earns no credit while it has nothing waiting
            self._served[job.tenant] = min(self._served.values(), default=0.0)
        self._tiers[tier_of(job)].setdefault(job.tenant, {})[job] = None
        self.count += 1

    def remove(self, job: Job, *, served: bool = False) -> None:
        tier = self._tiers[tier_of(job)]
        if job not in tier.get(job.tenant, ()):
            return
        del tier[job.tenant][job]
        self.count -= 1
        if served:
            self._served[job.tenant] += self._charge(job)
        if not tier[job.tenant]:
            del tier[job.tenant]
            if not any(job.tenant in each for each in self._tiers):
                del self._served[job.tenant]

    def demote(self, job: Job) -> None:
        served = self._served[job.tenant]
        self.remove(job)
        job.late = True
        self.add(job)
        self._served[job.tenant] = served

    def front(self, tier: int, count: int) -> list[Job]:
        """The next jobs of a tier, in the order that they would go if each found room."""
        lines = self._tiers[tier]
        if len(lines) == 1:
            return list(itertools.islice(next(iter(lines.values())), count))
        turns = []
        for tenant in heapq.nsmallest(count, lines, key=self._served.__getitem__):
            turn = self._served[tenant]
            for job in itertools.islice(lines[tenant], count):
                turns.append((turn, job))
                turn += self._charge(job)
        return [job for _, job in sorted(turns, key=lambda pair: pair[0])[:count]]

    def least_deserving(self) -> Job:
        """The newest job of the tenant with the most waiting, in the last tier that has any."""
        lines = next(tier for tier in reversed(self._tiers) if tier)
        tenant = max(lines, key=lambda each: len(lines[each]) / self.shares.get(each, 1))
        return next(reversed(lines[tenant]))

    def _charge(self, job: Job) -> float:
        return job.prompt_tokens / self.shares.get(job.tenant, 1)
