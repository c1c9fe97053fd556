"""Several pods that act as one service: a slice's hosts, and converters on a bucket."""

import tensoryard
from tests.deploy import traffic
from tests.deploy.chart import SERVICES, example
from tests.deploy.kubelet import on_loopback, running_kubelet
from tests.deploy.programs import eventually, fetch
from tests.profiles.storage.s3_server import ENVIRONMENT, s3  # noqa: F401 (a fixture)


def only(service, values):
    return on_loopback({name: {"enabled": False} for name in SERVICES} | {service: values})


def test_a_slice_forms_and_its_probes_bring_it_back_after_a_host_is_lost(small_cluster):
    release = small_cluster.release("slice")
    release.helm("install", only("executor", {"hosts": 2}))
    with running_kubelet(release) as kubelet:
        first, second = kubelet.start({"executor": 2})["executor"]
        with tensoryard.connect(first.address, **first.credentials()) as executor:
            assert len(executor.devices()) == 2
        traffic.execute(first.address, **first.credentials())
        assert second.probe("liveness")

        second.process.kill()
        eventually(lambda: fetch(first.probe_url("liveness")) == (503, "NOT_SERVING\n"))
        assert not first.probe("readiness")

        second.start_process()
        first.process.terminate()
        first.process.wait()
        first.start_process()
        first.wait_started()
        second.wait_started()
        traffic.execute(first.address, **first.credentials())


def test_converters_on_a_bucket_serve_each_others_traces(small_cluster, s3, monkeypatch):  # noqa: F811
    release = small_cluster.release("bucket")
    keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION")
    release.put_secret("trace-bucket", {key: ENVIRONMENT[key] for key in keys})
    for key in keys:  # They must come from the Secret.
        monkeypatch.delenv(key)
    values = example("values-bucket")["profiles"] | {"autoscaling": {}, "replicas": 2}
    values["bucket"] |= {"url": "s3://traces/chart", "endpoint": s3.endpoint_url}
    release.helm("install", only("profiles", values))
    with running_kubelet(release) as kubelet:
        first, second = kubelet.start({"profiles": 2})["profiles"]
        trace = traffic.convert(first.address, **first.credentials())
        first.process.kill()
        with tensoryard.ProfilesClient(second.address, **first.credentials()) as profiles:
            assert profiles.summary(trace).kernel_count == 2
    assert s3.find("traces/chart")
