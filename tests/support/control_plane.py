"""A real Kubernetes control plane, for a process that has a network namespace to itself."""

import asyncio
import json
import os
import secrets
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.waiting import until

ETCD = "http://127.0.0.1:2379"
CONTROLLERS = ("deployment", "replicaset", "endpointslice", "garbage-collector")


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        token = secrets.token_hex()
        (folder / "tokens").write_text(f'{token},admin,1,"system:masters"\n')
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "accounts.key").write_bytes(key)
        os.environ["KUBECONFIG"] = str(self.kubeconfig(folder / "admin.json", token))

    def kubeconfig(self, path, token):
        cluster = {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": str(self.folder / "apiserver.crt"),
        }
        context = {"cluster": "c", "user": "u", "namespace": "default"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": context}],
            "current-context": "x",
        }
        path.write_text(json.dumps(config))
        return path

    async def start(self):
        await self.run("ip", "link", "set", "lo", "up")
        # EndpointSlices refuse loopback addresses. This makes the pods' whole range local.
        await self.run("ip", "addr", "add", "10.244.0.1/24", "dev", "lo")
        self._spawn("etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync")
        await self.start_api_server()
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={os.environ['KUBECONFIG']}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=" + ",".join(f"{each}-controller" for each in CONTROLLERS),
        )

    async def start_api_server(self):
        self.api_server = self._spawn(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self.folder}/tokens",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={self.folder}/accounts.key",
            f"--service-account-signing-key-file={self.folder}/accounts.key",
            "--service-account-issuer=https://kubernetes.test",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
        )

        async def is_ready():
            await asyncio.sleep(0.3)
            return await self.run("kubectl", "get", "--raw=/readyz", check=False) == "ok"

        await until(is_ready, 60)

    async def run(self, *command, check=True):
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def _spawn(self, *command):
        with (self.folder / f"{command[0]}.log").open("a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log)
