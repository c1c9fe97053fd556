"""Kubernetes' real control plane on loopback. It places pods on nodes, but no node runs them."""

import base64
import json
import secrets
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme

from tests.deploy.chart import CHART
from tests.deploy.programs import attempt, daemon, eventually, loopback_address, run

_CONTROLLERS = (
    "daemonset,statefulset,deployment,replicaset,persistentvolume-binder,garbagecollector"
)


class Cluster:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig
        # Not the developer's cluster, and none of their caches or plugins.
        self.env = {"KUBECONFIG": str(kubeconfig), "HOME": str(kubeconfig.parent)}

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.env, **options)

    def apply(self, *objects, flags=()):
        bundle = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", "--validate=strict", "--filename=-", *flags, input=bundle)

    def add_node(self, name, labels=(), devices=None):
        """A node with a volume to claim. Like a cloud's, it is tainted for its devices."""
        capacity = {"cpu": "100", "memory": "200Gi", "pods": "100", **(devices or {})}
        taints = [{"key": key, "value": "present", "effect": "NoSchedule"} for key in devices or ()]
        node = _object("Node", name, spec={"taints": taints}, status={"capacity": capacity})
        node["metadata"]["labels"] = dict(labels)
        disk = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"]}
        self.apply(
            node, _object("PersistentVolume", name, spec=disk | {"hostPath": {"path": "/v"}})
        )

    def release(self, namespace):
        self.apply(_object("Namespace", namespace))
        return Release(self, namespace)


class Release:
    """The chart, as the release `tensoryard` in a namespace of its own."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace

    def helm(self, verb, values=None):
        """Installs, upgrades, rolls back by one or uninstalls, and returns what helm printed."""
        chart = {
            "install": [CHART, "--values=-"],
            "upgrade": [CHART, "--values=-", "--reset-values"],
            "rollback": [],
            "uninstall": [],
        }[verb]
        command = ["helm", verb, "tensoryard", *chart, f"--namespace={self.namespace}"]
        return run(*command, env=self.cluster.env, input=json.dumps(values or {}))

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def get(self, kinds, *arguments):
        return json.loads(self.kubectl("get", kinds, *arguments, "--output=json"))

    def secret(self, name):
        data = self.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def put_secret(self, name, data):
        self.cluster.apply(
            _object("Secret", name, stringData=data), flags=[f"--namespace={self.namespace}"]
        )

    def ca(self):
        return self.get("configmap", "tensoryard-ca")["data"]["ca.crt"]

    def pods(self, service, count=1):
        """Waits until the scheduler has placed that many."""

        def pods():
            return self.get("pods", f"--selector=app.kubernetes.io/component={service}")["items"]

        def placed():
            found = [pod for pod in pods() if "nodeName" in pod["spec"]]
            return len(found) == count and found

        return eventually(placed, lambda: self.kubectl("get", "events"))


def _object(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


@contextmanager
def running_cluster(controllers=True):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, host = Path(name), loopback_address()
        cluster = Cluster(_write_credentials(folder, host))
        store, peer = f"http://{host}:2379", f"http://{host}:2380"
        etcd = [f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"]
        etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
        etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        stack.enter_context(daemon(folder, "etcd", *etcd, "--unsafe-no-fsync"))

        key = folder / "server.key"
        flags = [f"--etcd-servers={store}", f"--token-auth-file={folder}/tokens.csv"]
        flags += [f"--bind-address={host}", f"--advertise-address={host}"]
        flags += [f"--tls-cert-file={folder}/server.crt", f"--tls-private-key-file={key}"]
        flags += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
        flags += ["--service-account-issuer=tests", "--endpoint-reconciler-type=none"]
        # With no kubelet to report on them, nodes would be tainted as not ready.
        flags += ["--disable-admission-plugins=TaintNodesByCondition", "--allow-privileged"]

        def ready():
            return attempt("kubectl", "get", "--raw=/readyz", env=cluster.env).stdout == "ok"

        server = stack.enter_context(daemon(folder, "kube-apiserver", *flags, ready=ready))
        stack.callback(server.kill)  # A graceful stop waits for every watch to end.
        if controllers:
            flags = [f"--kubeconfig={cluster.kubeconfig}", "--secure-port=0"]
            flags += ["--leader-elect=false"]
            stack.enter_context(daemon(folder, "kube-scheduler", *flags))
            flags += [f"--controllers={_CONTROLLERS}", f"--flex-volume-plugin-dir={folder}/flex"]
            stack.enter_context(daemon(folder, "kube-controller-manager", *flags))
        yield cluster


def _write_credentials(folder, host):
    ca, token = trustme.CA(), secrets.token_hex()
    issued = ca.issue_cert(host)
    issued.private_key_pem.write_to_path(folder / "server.key")
    issued.cert_chain_pems[0].write_to_path(folder / "server.crt")
    ca.cert_pem.write_to_path(folder / "ca.crt")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://{host}:6443", "certificate-authority": f"{folder}/ca.crt"}
    settings = {
        "clusters": [{"name": "tests", "cluster": server}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    path = folder / "kubeconfig"
    path.touch(0o600)
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **settings}))
    return path


def install_monitoring_kinds(cluster):
    """Stands in for the Prometheus Operator's two definitions, and accepts any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("PodMonitor", "PrometheusRule"):
        group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        definition = _object("CustomResourceDefinition", f"{plural}.{group}", spec=spec)
        cluster.apply(definition | {"apiVersion": "apiextensions.k8s.io/v1"})
        eventually(lambda kind=kind: kind in cluster.kubectl("api-resources"))
