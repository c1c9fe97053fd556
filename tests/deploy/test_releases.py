"""Install, upgrade and uninstall, on a real API server."""

import itertools
import json

import pytest
from cryptography import x509

from tests.deploy.chart import SERVICES, example
from tests.deploy.cluster import install_monitoring_kinds, running_cluster

KINDS = (
    "daemonsets,statefulsets,deployments,services,secrets,configmaps,serviceaccounts,"
    "networkpolicies,horizontalpodautoscalers,persistentvolumeclaims,podmonitors,prometheusrules"
)
MONITORED = {"monitoring": {"podMonitors": True, "alerts": True, "dashboard": True}}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(controllers=False) as cluster:
        install_monitoring_kinds(cluster)
        yield cluster


@pytest.fixture
def release(cluster):
    return cluster.release(f"team-{next(_numbers)}")


def objects(release):
    items = release.get(KINDS, "--selector=app.kubernetes.io/instance=tensoryard")["items"]
    return {(item["kind"], item["metadata"]["name"]): item for item in items}


def secrets(release):
    return {
        name: item["data"] for (kind, name), item in objects(release).items() if kind == "Secret"
    }


def changed(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


@pytest.mark.parametrize("name", [None, "values-tpu-slice", "values-bucket", "values-gke-gpus"])
def test_install_upgrade_and_uninstall(release, name):
    values = example(name) if name else {}
    release.helm("install", values)
    made = secrets(release)
    assert len(made) == (8 if name == "values-tpu-slice" else 7)  # A slice has a secret of its own.

    release.helm("upgrade", values | MONITORED | {"image": {"tag": "next"}})
    upgraded = objects(release)
    pods = [
        item["spec"]["template"] for item in upgraded.values() if item["apiVersion"] == "apps/v1"
    ]
    images = {pod["spec"]["containers"][0]["image"] for pod in pods}
    assert images == {f"tensoryard-{service}:next" for service in SERVICES}
    assert secrets(release) == made
    assert json.loads(upgraded["ConfigMap", "tensoryard-dashboard"]["data"]["tensoryard.json"])
    assert upgraded["PrometheusRule", "tensoryard"]["spec"]["groups"]

    release.helm("uninstall")
    traces = (
        set() if name == "values-bucket" else {("PersistentVolumeClaim", "tensoryard-profiles")}
    )
    assert set(objects(release)) == traces


def test_a_release_can_change_shape_and_keeps_its_volume(release):
    release.helm("install")
    claim = release.get("pvc", "tensoryard-profiles")["metadata"]["uid"]
    release.helm("upgrade", example("values-bucket") | example("values-tpu-slice"))
    assert ("HorizontalPodAutoscaler", "tensoryard-profiles") in objects(release)
    release.helm("upgrade")
    assert release.get("deployment", "tensoryard-profiles")["spec"]["strategy"] == {
        "type": "Recreate"
    }
    release.helm("uninstall")
    release.helm("install")
    assert release.get("pvc", "tensoryard-profiles")["metadata"]["uid"] == claim


def test_an_upgrade_changes_only_the_credentials_that_it_must(release):
    values = {"profiles": {"enabled": False}}
    release.helm("install", values)
    templates = release.get("daemonsets,statefulsets")["items"]
    states = [secrets(release)]

    def upgrade(**more):
        values.update(more)
        release.helm("upgrade", values)
        states.append(secrets(release))
        return changed(*states[-2:])

    assert upgrade(profiles={}) == {"tensoryard-profiles-tls", "tensoryard-profiles-tokens"}
    certificates = {f"tensoryard-{service}-tls" for service in SERVICES}
    assert upgrade(tls={"revision": 2}) == certificates
    assert (
        upgrade(tls={"revision": 2, "extraNames": ["tpu.example.com", "192.0.2.7"]}) == certificates
    )
    pem = release.secret("tensoryard-executor-tls")["tls.crt"].encode()
    extensions = x509.load_pem_x509_certificate(pem).extensions
    names = {
        str(n.value) for n in extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    }
    assert {"tpu.example.com", "192.0.2.7", "localhost"} < names

    assert upgrade(agent={"tokens": [{"name": "viewer"}]}) == {"tensoryard-agent-tokens"}
    before, after = (state["tensoryard-agent-tokens"] for state in states[-2:])
    assert changed(before, after) == {"scheduler", "tokens"}

    release.kubectl("delete", "secret", "tensoryard-ca")
    assert upgrade() == {"tensoryard-ca", *certificates}
    assert release.ca() == release.secret("tensoryard-ca")["tls.crt"]

    # No pod restarts for any of this.
    now = release.get("daemonsets,statefulsets")["items"]
    assert [item["spec"] for item in now] == [item["spec"] for item in templates]


def test_a_rollback_brings_back_no_token_and_no_ca(release):
    release.helm("install")
    first = secrets(release)
    release.kubectl("delete", "secret", "tensoryard-ca")
    release.helm("upgrade", {"agent": {"tokens": [{"name": "viewer"}]}, "image": {"tag": "next"}})
    second = secrets(release), release.ca()
    release.helm("rollback")
    assert "next" not in json.dumps(release.get("daemonset", "tensoryard-agent")["spec"])
    assert (secrets(release), release.ca()) == second

    release.helm("upgrade")  # The name is back, and its token is new.
    now = secrets(release)["tensoryard-agent-tokens"]
    assert changed(first["tensoryard-agent-tokens"], now) == {"scheduler", "tokens"}


def test_credentials_go_when_the_chart_stops_making_them_unless_they_are_adopted(release):
    release.helm("install")
    made = secrets(release)
    adopted = {"existingTokenSecret": "tensoryard-profiles-tokens"}
    release.helm("upgrade", {"agent": {"existingTokenSecret": "mine"}, "profiles": adopted})
    assert changed(made, secrets(release)) == {"tensoryard-agent-tokens"}
    release.helm("rollback")
    assert "tensoryard-agent-tokens" not in secrets(release)


def test_a_secret_of_the_users_is_never_replaced_and_must_have_a_scrapers_token(release):
    release.put_secret("tensoryard-agent-tokens", {"tokens": "mine"})
    with pytest.raises(AssertionError, match="is not this release's"):
        release.helm("install")
    own = {"agent": {"existingTokenSecret": "tensoryard-agent-tokens"}}
    with pytest.raises(AssertionError, match="under the key metrics-token"):
        release.helm("install", own | MONITORED)
    release.helm("install", own)
    release.helm("uninstall")
    assert release.secret("tensoryard-agent-tokens") == {"tokens": "mine"}


def test_no_two_services_or_releases_share_a_secret(cluster):
    values = []
    for namespace in ("first", "second"):
        release = cluster.release(namespace)
        release.helm("install")
        values += [value for data in secrets(release).values() for value in data.values()]
    assert len(set(values)) == len(values) == 32


def test_existing_secrets_are_mounted_and_none_is_made(release):
    own = {"existingTlsSecret": "my-certificate", "existingTokenSecret": "my-tokens"}
    release.helm("install", dict.fromkeys(SERVICES, own))
    assert not secrets(release)
    for item in release.get("daemonsets,statefulsets,deployments")["items"]:
        volumes = item["spec"]["template"]["spec"]["volumes"]
        assert {v["secret"]["secretName"] for v in volumes if "secret" in v} == set(own.values())
