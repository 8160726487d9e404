"""One cluster's day. test_cluster.py runs it, in a network namespace of its own."""

import asyncio
import base64
import json
import random
import shutil
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.apps_v1 import Deployment
from lightkube.resources.coordination_v1 import Lease
from lightkube.resources.core_v1 import ConfigMap, Pod, Secret
from lightkube.resources.discovery_v1 import EndpointSlice
from lightkube.types import PatchType

from headrace.control.scaling.cluster import LEASE_S, ClusterPool, WriterLease
from headrace.scheduler.access.keys import Key, KeyFile, digest
from headrace.scheduler.fleet.kubernetes import FAILURES, connect
from support.control_plane import ControlPlane
from support.fake_triton import ReadingLlm
from support.kubelet import Kubelet
from support.models import give_another_tokenizer
from support.waiting import until

CHART = Path(__file__).parents[2] / "deploy/chart"
TINY = next(Path(__file__).parents[1].glob("released/a69fd08/built.build/**/tiny/1/weights"))
SETTINGS = "keysSecret=keys,noticeSeconds=2,gateway.workers=1,servers.prePull=true"
PROMPT = "one dog"
STARTED_S = time.monotonic()


class Cluster:
    def __init__(self, plane, client):
        self.plane, self.client = plane, client
        self.kubelet = Kubelet(plane, client)
        self.settings = SETTINGS
        self.users = 2
        self.outcomes = Counter()
        self.builds = Counter()
        self.gateways = []
        scaling = {"concurrency": 4, "max": 3, "down_after_s": 4}
        pools = {
            "a": {"kubernetes": {"replicas": 2}, "autoscale": scaling | {"dry_run": True}},
            "b": {"kubernetes": None, "autoscale": scaling},
        }
        self.model = {"source": "acme/v1", "pools": pools}

    def put_on_hub(self, name):
        """There is no Hub here. Its cache is in the store, where only a pool's pods look."""
        cached, commit = self.plane.folder / f"r-store/hub/hub/models--acme--{name}", name[-1] * 40
        folder = shutil.copytree(TINY, cached / "snapshots" / commit)
        if name != "v1":
            give_another_tokenizer(folder)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(commit)

    async def install(self, *, hooks=False):
        path = self.plane.folder / "config.yaml"
        path.write_text(json.dumps({"models": {"llm": self.model}}))
        options = ("--set-file", f"config={path}", "--set", self.settings)
        options += (f"--no-hooks={not hooks}",)
        await self.plane.run("helm", "upgrade", "--install", "r", CHART, *options)

    async def set_keys(self, *names):
        """Each key's secret is its name."""
        keys = {each: Key(sha256=digest(each), tenant="t", admin=True) for each in names}
        data = {
            "keys.json": base64.b64encode(KeyFile(keys=keys).model_dump_json().encode()).decode()
        }
        await self.client.apply(
            Secret(metadata=ObjectMeta(name="keys"), data=data), field_manager="operator"
        )

    async def status(self, gateway, key="app"):
        url, headers = f"http://{gateway}:8000/status", {"Authorization": f"Bearer {key}"}
        async with aiohttp.request("GET", url, headers=headers) as reply:
            return reply.status, await reply.json()

    async def endpoints(self, service):
        slices = self.client.list(EndpointSlice, labels={"kubernetes.io/service-name": service})
        return {
            each.targetRef.name: each.addresses[0]
            async for found in slices
            for each in found.endpoints or ()
            if each.conditions.ready
        }

    async def proxy(self):
        while True:
            with suppress(*FAILURES):
                self.gateways = list((await self.endpoints("r-gateway")).values())
            await asyncio.sleep(0.3)

    async def use(self, user):
        body = {"model": "llm", "prompt": PROMPT, "max_tokens": 40, "stream": True}
        headers = {"Authorization": "Bearer app"}
        while True:
            if user >= self.users or not self.gateways:
                await asyncio.sleep(0.2)
                continue
            url = f"http://{random.choice(self.gateways)}:8000/v1/completions"
            async with aiohttp.request("POST", url, json=body, headers=headers) as reply:
                text = await reply.text()
            if text.endswith("[DONE]\n\n"):
                chunks = [json.loads(each[len("data:") :]) for each in text.split("\n\n")[:-2]]
                text = "".join(each["choices"][0]["text"] for each in chunks)
                self.builds[chunks[-1]["system_fingerprint"]] += 1
            self.outcomes["right" if text == ReadingLlm.right_answer(PROMPT) else text] += 1

    async def hears_only(self, builds):
        """The next few answers are theirs, once those that were under way have come."""
        for count in (self.users, 4):
            before = self.builds.copy()
            await until(lambda n=count, seen=before: (self.builds - seen).total() >= n)
        assert set(self.builds - before) <= builds

    async def size(self, pool):
        return (await self.client.get(Deployment, f"r-pool-{pool}")).spec.replicas

    async def roll(self, *parts):
        for part in parts:
            await until(lambda part=part: self.has_rolled(f"r-{part}"), 90)

    async def reaches(self, **sizes):
        """Until the pools have these sizes, and a gateway has sent work to just their pods."""

        async def has_them():
            await asyncio.sleep(0.3)
            pods = {pool: await self.endpoints(f"r-pool-{pool}") for pool in sizes}
            if {pool: len(each) for pool, each in pods.items()} != sizes or not self.gateways:
                return False
            replicas = (await self.status(self.gateways[0]))[1]["replicas"]
            sent = {
                each["name"]: each["models"].get("llm", {}).get("requests") for each in replicas
            }
            return sent.keys() == set().union(*pods.values()) and all(sent.values())

        await until(has_them, 90)
        say(f"the pools are at {sizes}; {self.outcomes}")

    async def has_lease(self):
        """The control process takes it a little after it has started."""
        return "r-control" in [each.metadata.name async for each in self.client.list(Lease)]

    async def has_rolled(self, name):
        await asyncio.sleep(0.3)
        found = await self.client.get(Deployment, name)
        status, wanted = found.status, found.spec.replicas
        counts = (status.replicas, status.updatedReplicas, status.readyReplicas)
        return status.observedGeneration == found.metadata.generation and set(counts) == {wanted}


def say(text):
    print(f"{time.monotonic() - STARTED_S:4.0f} s  {text}", flush=True)


async def live_through_a_day(cluster):
    cluster.put_on_hub("v1")
    await cluster.set_keys("app", "leaked")
    await cluster.install(hooks=True)
    await cluster.roll("pool-a", "pool-b", "gateway")
    await until(lambda: cluster.outcomes and len(cluster.gateways) == 2)
    await check_permissions(cluster)
    token = await empty_what_control_wrote(cluster.client)
    await revoke_a_key(cluster)
    await asyncio.gather(check_the_least_loaded_pod_goes(cluster), refuse_a_bad_config(cluster))
    # For some seconds after this, Kubernetes' controllers may not see a pod's new deletion cost.
    await restart_the_api_server(cluster)
    await until(lambda: is_put_back(cluster.client, token), 30)
    await asyncio.gather(turn_autoscaling_on(cluster), check_sizes_outlast_upgrades(cluster))
    await upgrade_to_another_tokenizer_and_back(cluster)
    assert cluster.outcomes.keys() == {"right"}, cluster.outcomes


async def check_permissions(cluster):
    for account, *action in (
        ("gateway", "patch", "deployments", "--subresource=scale"),
        ("control", "get", "secrets"),
        ("control", "patch", "secrets/keys"),
        ("control", "patch", "deployments/r-gateway", "--subresource=scale"),
    ):
        command = ("auth", "can-i", *action, f"--as=system:serviceaccount:default:r-{account}")
        assert await cluster.plane.run("kubectl", *command, check=False) == "no"
    await until(cluster.has_lease, 30)
    assert not await WriterLease(cluster.client, "r-control").hold(0)


async def empty_what_control_wrote(client):
    """As `helm upgrade --force-replace` does."""
    token = (await client.get(Secret, "r-control")).data
    await until(lambda: is_put_back(client, token), 30)
    for kind, name in ((Secret, "r-control"), (ConfigMap, "r-weights")):
        await client.patch(kind, name, {"data": None}, patch_type=PatchType.MERGE)
    return token


async def is_put_back(client, token):
    weights = (await client.get(ConfigMap, "r-weights")).data
    return weights and (await client.get(Secret, "r-control")).data == token


async def refuse_a_bad_config(cluster):
    async def in_force():
        config = await cluster.client.get(ConfigMap, "r-config")
        control = await cluster.client.get(Deployment, "r-control")
        return config.data, control.metadata.generation

    say("upgrading to a config with a misspelt key")
    before = await in_force()
    model = {"source": "acme/v1", "pools": {"a": {"kubernetes": {"replica": 3}}}}
    (path := cluster.plane.folder / "bad.yaml").write_text(json.dumps({"models": {"llm": model}}))
    options = (f"--set-file=config={path}", f"--set={cluster.settings}")
    await cluster.plane.run("helm", "upgrade", "r", CHART, *options, check=False)
    assert "kubernetes.replica: unknown key" in cluster.kubelet.log("check")
    assert await in_force() == before


async def restart_the_api_server(cluster):
    say("restarting the API server, with its history compacted")
    (plane := cluster.plane).api_server.kill()
    status = json.loads(await plane.run("etcdctl", "endpoint", "status", "--write-out=json"))
    await plane.run("etcdctl", "compact", str(status[0]["Status"]["header"]["revision"]))
    before = cluster.outcomes["right"]
    await plane.start_api_server()
    assert cluster.outcomes["right"] > before


async def revoke_a_key(cluster):
    async def replies():
        return {(await cluster.status(each, "leaked"))[0] for each in cluster.gateways}

    async def is_refused():
        await asyncio.sleep(0.2)
        return await replies() == {401}

    say("revoking a key")
    assert await replies() == {200}
    await cluster.set_keys("app")
    await until(is_refused)


async def turn_autoscaling_on(cluster):
    say("turning autoscaling on")
    cluster.kubelet.gpus["a"], cluster.users = 2, 15
    del cluster.model["pools"]["a"]["autoscale"]["dry_run"]
    await cluster.install()
    assert await cluster.size("a") == 2
    await cluster.roll("control")
    await cluster.client.delete(Lease, "r-control")  # or its successor would wait out its term
    await until(
        lambda: "takes over from a, which has no GPUs" in cluster.kubelet.log("control"), 90
    )
    await cluster.reaches(a=2, b=2)
    cluster.users = 2
    await cluster.reaches(a=1, b=1)


async def upgrade_to_another_tokenizer_and_back(cluster):
    client, kubelet = cluster.client, cluster.kubelet

    async def written_by_control():
        weights = (await client.get(ConfigMap, "r-weights")).data["weights.json"]
        return json.loads(weights)["version"], (await client.get(Secret, "r-control")).data

    say("upgrading, with a build that fails")
    old_builds, (version, token) = set(cluster.builds), await written_by_control()
    kubelet.gpus["a"], cluster.model["source"] = 3, "acme/v2"
    await cluster.install()
    later_version, later_token = await written_by_control()
    assert (later_version >= version, later_token) == (True, token)

    (old_pod,) = await cluster.endpoints("r-pool-a")
    await client.delete(Pod, old_pod)

    async def is_replaced():
        await asyncio.sleep(0.3)
        return (await cluster.endpoints("r-pool-a")).keys() - {old_pod}

    await until(is_replaced, 60)
    await until(lambda: "cannot download acme/v2" in kubelet.log("pool-a"), 60)
    await cluster.roll("gateway")
    await cluster.hears_only(old_builds)

    say("the build can pass")
    cluster.put_on_hub("v2")
    await cluster.roll("pool-a", "pool-b")
    new_builds = await until(lambda: set(cluster.builds) - old_builds)
    await cluster.hears_only(new_builds)

    say("rolling back, with no Hub")
    shutil.rmtree(cluster.plane.folder / "r-store/hub")
    await cluster.plane.run("helm", "rollback", "r", "--force-conflicts", "--no-hooks")
    before = cluster.builds.copy()
    await cluster.roll("pool-b", "gateway")
    await until(lambda: old_builds <= set(cluster.builds - before))
    say(f"rolled back; {cluster.outcomes}")


async def check_sizes_outlast_upgrades(cluster):
    """As Helm 3 applies a chart. The pods of this other namespace never run."""
    pool = {"kubernetes": {"replicas": 8}, "autoscale": {"concurrency": 1, "max": 9}}
    config = {"models": {"m": {"source": "x", "pools": {"p": pool}}}}

    async def sizes_after_upgrade(settings, *, dry_run=False):
        if "autoscale" in pool:
            pool["autoscale"]["dry_run"] = dry_run
        (path := cluster.plane.folder / "other.yaml").write_text(json.dumps(config))
        options = ["--namespace=other", "--create-namespace", "--server-side=false", "--no-hooks"]
        options += [f"--set-file=config={path}", f"--set=allowAnonymous=true,{settings}"]
        await cluster.plane.run("helm", "upgrade", "--install", "o", CHART, *options)
        listed = cluster.client.list(Deployment, namespace="other")
        sizes = {each.metadata.name: each.spec.replicas async for each in listed}
        return sizes["o-pool-p"], sizes["o-gateway"]

    assert await sizes_after_upgrade("gateway.replicas=3", dry_run=True) == (8, 3)
    assert await sizes_after_upgrade("gateway.autoscale.max=5") == (8, 3)
    await ClusterPool(cluster.client, "other", "o-pool-p").scale(6, {})
    assert await sizes_after_upgrade("gateway.autoscale.max=6") == (6, 3)
    del pool["autoscale"], pool["kubernetes"]["replicas"]  # as for KEDA
    assert await sizes_after_upgrade("gateway.autoscale.max=6") == (6, 3)


async def check_the_lease_passes_on(client):
    first, second = WriterLease(client, "other"), WriterLease(client, "other")
    held = [await first.hold(0), await second.hold(0), await second.hold(LEASE_S - 1)]
    held += [await second.hold(LEASE_S), await first.hold(LEASE_S)]
    assert held == [True, False, False, True, False]


async def check_the_least_loaded_pod_goes(cluster):
    """On the gateways' Deployment, which no autoscaler is watching."""
    busy, _idle = sorted(await cluster.endpoints("r-gateway"))
    await (pool := ClusterPool(cluster.client, None, "r-gateway")).size()
    await pool.scale(1, {busy: 5})

    async def only_the_busy_is_left():
        return list(await cluster.endpoints("r-gateway")) == [busy]

    await until(only_the_busy_is_left)
    cluster.settings += ",gateway.replicas=1"


async def main(folder):
    await (plane := ControlPlane(Path(folder))).start()
    say("the control plane is up")
    async with connect() as client, asyncio.TaskGroup() as tasks:
        cluster = Cluster(plane, client)
        chores = (cluster.kubelet.run(), cluster.proxy(), *map(cluster.use, range(15)))
        running = list(map(tasks.create_task, chores))
        try:
            await live_through_a_day(cluster)
            await check_the_lease_passes_on(client)
        finally:
            print(*map(cluster.kubelet.log, ("control", "gateway", "pool")))
            for task in running:
                task.cancel()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
