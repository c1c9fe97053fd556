"""Two replicas on one bucket of a real S3 server, SeaweedFS, on loopback."""

import shutil
from contextlib import ExitStack

import pytest

from tensoryard import ProfilesClient, errors
from tests.profiles.storage.s3_server import s3 as s3
from tests.profiles.traces import gpu_xplane, kineto
from tests.servers import cli, running, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's `weed` is not on PATH"),
]


@pytest.fixture
def replica(s3, tmp_path, request):
    """Starts one, on a prefix of the bucket for this test alone."""
    with ExitStack() as stack:

        def start(name, *flags):
            (tmp_path / name).mkdir()
            flags += (f"--storage=s3://{start.root}", f"--storage-endpoint={s3.endpoint_url}")
            server = stack.enter_context(running("profiles", tmp_path / name, *flags))
            return server, stack.enter_context(ProfilesClient(server.address))

        start.root = f"traces/{request.node.name}"
        yield start


def objects(s3, replica):
    found = s3.find(f"{replica.root}/traces", detail=True)
    return [key for key, info in found.items() if info["type"] == "file"]


def test_replicas_share_uploads_limits_and_deletions(s3, replica, write):
    (_, a), (second, b) = replica("a"), replica("b", "--storage-limit=60kB")
    path = write(kineto(padding="x" * 40_000), "torch")
    torch, jax = a.upload(path), a.upload(write(gpu_xplane([("gemm", 7)]), "jax"))
    assert b.list() == [jax, torch]
    assert b.summary(torch) == a.summary(torch)
    assert b.convert(jax, "kernel_stats", encoding="rows").json()[0]["total_duration_us"] == 7
    assert b.upload(path).trace_id == torch.trace_id
    assert not second.metric("tensoryard_profiles_uploaded_bytes_total")

    other = write(kineto(padding="y" * 40_000), "other")
    with pytest.raises(errors.ResourceExhausted, match="--storage-limit"):
        b.upload(other)
    a.delete(torch)
    with pytest.raises(errors.NotFound):
        b.summary(torch)
    a.delete(b.upload(other))
    b.delete(jax)
    assert a.list() == objects(s3, replica) == []


def test_lost_or_damaged_object_is_an_error_that_an_upload_mends(s3, replica, write):
    (_, a), (_, b) = replica("a"), replica("b")
    path = write(kineto())
    trace = a.upload(path)
    [key] = [key for key in s3.find(replica.root) if key.endswith(trace.files[0].digest)]
    s3.pipe_file(key, kineto().replace(b"40.001", b"99.001"))
    with pytest.raises(errors.DataLoss, match="copy of 'trace' is damaged"):
        b.summary(trace)
    s3.rm_file(key)
    with pytest.raises(errors.NotFound):
        b.summary(trace)
    assert b.summary(a.upload(path)).kernel_time_us == 42.003


def test_retention_clears_the_bucket_of_our_objects_only(s3, replica, write):
    foreign = f"{replica.root}/traces/notes.txt"
    s3.pipe_file(foreign, b"someone else's")
    _, client = replica("a", "--retention=1s")
    client.upload(write(kineto()))
    wait_until(lambda: objects(s3, replica) == [foreign])


@pytest.mark.parametrize(
    ("bucket", "env", "complaint"),
    [
        ("traces/x", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "cannot use its bucket s3://traces/x"),
        ("traces/newer", {}, "Upgrade Tensoryard"),
    ],
)
def test_unusable_bucket_stops_the_server_with_one_line(s3, tmp_path, bucket, env, complaint):
    s3.pipe_file("traces/newer/format.json", b'{"service":"profiles","format_version":2}')
    flags = [f"--storage=s3://{bucket}", f"--storage-endpoint={s3.endpoint_url}"]
    flags += ["--listen=127.0.0.1:0", "--metrics=off", f"--data-dir={tmp_path}"]
    done = cli("serve", "profiles", *flags, env=env, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert complaint in done.stderr
