"""A real Prometheus, set up from a release's objects as the Prometheus Operator would do it."""

import json
import re
from contextlib import contextmanager
from urllib.parse import urlencode

from tests.deploy.programs import daemon, fetch, loopback_address


class Prometheus:
    def __init__(self, address):
        self.address = address

    def ask(self, path, **parameters):
        status, text = fetch(f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {text}"
        return json.loads(text)["data"]

    def query(self, expression):
        """The labels of each series in the result."""
        return [series["metric"] for series in self.ask("query", query=expression)["result"]]


@contextmanager
def running_prometheus(release, folder):
    (folder / "rules.json").write_text(
        json.dumps(release.get("prometheusrule", "tensoryard")["spec"])
    )
    jobs = [_scrape_job(release, monitor) for monitor in release.get("podmonitors")["items"]]
    settings = {"global": {"evaluation_interval": "1s"}, "rule_files": ["rules.json"]}
    (folder / "settings.json").write_text(json.dumps(settings | {"scrape_configs": jobs}))
    address = f"{loopback_address()}:9090"
    flags = [f"--config.file={folder}/settings.json", f"--storage.tsdb.path={folder}/data"]
    flags += [f"--web.listen-address={address}"]
    with daemon(
        folder, "prometheus", *flags, ready=lambda: fetch(f"http://{address}/-/ready")[0] == 200
    ):
        yield Prometheus(address)


def _scrape_job(release, monitor):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    wanted = {"container_port_name": endpoint["port"], "phase": "Running"}
    for label, value in monitor["spec"]["selector"]["matchLabels"].items():
        wanted["label_" + re.sub(r"\W", "_", label)] = value
    steps = [
        {"action": "keep", "source_labels": [f"__meta_kubernetes_pod_{key}"], "regex": value}
        for key, value in wanted.items()
    ]
    steps.append({"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"})
    for step in endpoint["relabelings"]:
        steps.append({re.sub("[A-Z]", r"_\g<0>", key).lower(): step[key] for key in step})
    discovery = {"role": "pod", "kubeconfig_file": str(release.cluster.kubeconfig)}
    job = {
        "job_name": f"podMonitor/{monitor['metadata']['name']}",
        "scrape_interval": endpoint["interval"],
        "kubernetes_sd_configs": [discovery | {"namespaces": {"names": [release.namespace]}}],
        "relabel_configs": steps,
    }
    if source := endpoint.get("authorization", {}).get("credentials"):
        job["authorization"] = {"credentials": release.secret(source["name"])[source["key"]]}
    return job
