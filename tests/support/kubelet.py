"""A stand-in for the scheduler and the kubelet: a process for each Pod, and its status.

Gateway and control pods run the real command, from the chart's own arguments, variables, mounts
and service account. A pool's pods run a timed stand-in replica.
"""

import asyncio
import base64
import itertools
import json
import os
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import ConfigMap, Node, Pod, Secret
from lightkube.types import PatchType

from headrace.scheduler.fleet.kubernetes import FAILURES
from support.served import HEADRACE
from support.waiting import until

CONTROL_IP = "10.244.0.2"
REPLICA = Path(__file__).parents[2] / "benchmarks/timed_fleet.py"


class Kubelet:
    def __init__(self, plane, client):
        self.gpus = {}
        """How many pods of each pool the cluster has room for."""
        self._plane = plane
        self._client = client
        self._addresses = (f"10.244.0.{number}" for number in itertools.count(3))
        self.running = {}

    def log(self, component):
        return "".join(each.read_text() for each in self._plane.folder.glob(f"*-{component}-*/log"))

    async def run(self):
        await self._client.create(Node(metadata=ObjectMeta(name="node")))
        async with asyncio.TaskGroup() as lives:
            while True:
                with suppress(*FAILURES):
                    async for pod in self._client.list(Pod):
                        await self._tend(pod, lives)
                await asyncio.sleep(0.3)

    async def _tend(self, pod, lives):
        name, pool = pod.metadata.name, pod.metadata.labels.get("headrace/pool")
        if pod.metadata.deletionTimestamp:
            if name in self.running:
                self.running[name][1].set()
        elif not pod.spec.nodeName:
            if sum(each == pool for each, _ in self.running.values()) < self.gpus.get(pool, 99):
                await self._bind(name)
                self.running[name] = pool, asyncio.Event()
                lives.create_task(self._live(pod, self.running[name][1]))
            elif not pod.status.conditions:
                refusal = {"reason": "Unschedulable", "lastTransitionTime": _time(ago_s=60)}
                conditions = [{"type": "PodScheduled", "status": "False"} | refusal]
                await self._set_status(name, conditions=conditions)

    async def _bind(self, name):
        binding = {"kind": "Binding", "apiVersion": "v1", "metadata": {"name": name}}
        (path := self._plane.folder / "binding.json").write_text(
            json.dumps(binding | {"target": {"name": "node"}})
        )
        await self._plane.run(
            "kubectl", "create", "--raw=/api/v1/namespaces/default/bindings", "-f", path
        )

    async def _live(self, pod, ending):
        name, (container,) = pod.metadata.name, pod.spec.containers
        address = CONTROL_IP if container.name == "control" else next(self._addresses)
        (root := self._plane.folder / name).mkdir()
        command, environment = await self._command(pod, container, root, address)
        with (root / "log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

        async def is_ready():
            assert process.poll() is None, (root / "log").read_text()
            await asyncio.sleep(0.2)
            probe = container.readinessProbe.httpGet
            port = {"triton": 8002, "control": 8003, "gateway": 8000}[container.name]
            url = f"http://{address}:{port}{probe.path if probe else '/health'}"
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", url) as reply:
                    return reply.ok

        await until(is_ready, 90)
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": _time()}
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        await self._set_status(name, conditions=[ready], **status)
        await ending.wait()
        if container.lifecycle:
            await self._plane.run(*container.lifecycle.preStop.exec.command)
        process.terminate()
        await until(lambda: process.poll() is not None, 60)
        await _insist(lambda: self._client.delete(Pod, name, grace_period=0))
        del self.running[name]

    async def _command(self, pod, container, root, address):
        if container.name == "triton":
            options = [
                "--replicas=1",
                "--slowdown=8",
                f"--host={address}",
                "--ports",
                "8001",
                "8002",
            ]
            return [sys.executable, REPLICA, *options], None
        mounts = {each.name: each.mountPath for each in container.volumeMounts}
        for volume in pod.spec.volumes:
            (folder := root / mounts[volume.name].lstrip("/")).parent.mkdir(
                parents=True, exist_ok=True
            )
            if volume.configMap:
                folder.mkdir()
                found = await self._client.get(ConfigMap, volume.configMap.name)
                for key, text in (found.data or {}).items():
                    (folder / key).write_text(text)
            else:
                (claim := self._plane.folder / volume.persistentVolumeClaim.claimName).mkdir(
                    exist_ok=True
                )
                folder.symlink_to(claim)

        def here(text):
            text = text.replace("0.0.0.0", address).replace("//r-control:", f"//{CONTROL_IP}:")
            return text.replace("/etc/", f"{root}/etc/").replace("/var/", f"{root}/var/")

        token = await self._plane.run("kubectl", "create", "token", pod.spec.serviceAccountName)
        environment = os.environ | {"KUBECONFIG": str(self._plane.kubeconfig(root / "kube", token))}
        for variable in container.env:
            if source := variable.valueFrom and variable.valueFrom.secretKeyRef:
                secret = await self._client.get(Secret, source.name)
                environment[variable.name] = base64.b64decode(secret.data[source.key]).decode()
            else:
                environment[variable.name] = here(variable.value)
        return [HEADRACE, *map(here, container.args)], environment

    async def _set_status(self, name, **status):
        change = {"status": status}
        await _insist(
            lambda: self._client.patch(Pod.Status, name, change, patch_type=PatchType.MERGE)
        )


async def _insist(call):
    async def succeeds():
        with suppress(*FAILURES):
            await call()
            return True

    await until(succeeds, 60)


def _time(ago_s=0):
    return (datetime.now(UTC) - timedelta(seconds=ago_s)).strftime("%Y-%m-%dT%H:%M:%SZ")
