import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tensoryard import ProfilesClient, errors
from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb
from tensoryard.rpc.channel import Channel
from tests.profiles.traces import event, gpu_xplane, kineto, zipped
from tests.servers import cli, running, wait_until

SERVICE = pb.DESCRIPTOR.services_by_name["ProfileConverter"]


def stored(server):
    return [path for path in server.data_dir.glob("storage/traces/*/*/*") if not path.suffix]


def cached(server):
    return list(server.data_dir.glob("principals/*/*/*"))


def deletions(server):
    logged = [line for line in server.logs() if line["event"] == "trace deleted"]
    return {line["trace_id"]: line["cause"] for line in logged}


def test_traces_are_private_and_kept_until_someone_deletes_them(tmp_path, write):
    (tmp_path / "profiles-data").mkdir(mode=0o755)
    umask = os.umask(0)
    try:
        with running("profiles", tmp_path) as server, ProfilesClient(server.address) as client:
            trace = client.upload(write(kineto()))
    finally:
        os.umask(umask)
    assert [each.name for each in server.data_dir.iterdir() if each.stat().st_mode & 0o77] == []

    [manifest] = server.data_dir.glob("storage/traces/*/*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"upload_time_ns": 1}))
    for file in manifest.parent.iterdir():
        os.utime(file, (1, 1))
    with running("profiles", tmp_path) as server, ProfilesClient(server.address) as client:
        assert (client.list(), deletions(server)) == ([trace], {})
        assert "never" in cli("profile", "list", "--address", server.address).stdout
        client.delete(trace)
        assert deletions(server) == {trace.trace_id: "requested"}


def test_acknowledged_trace_survives_kill_and_leftovers_go(tmp_path, write):
    with running("profiles", tmp_path) as server, ProfilesClient(server.address) as client:
        trace = client.upload(write(kineto()))
        server.kill()
        [blob] = stored(server)
        orphan = blob.parent.with_name("0" * 32)
        orphan.mkdir()
        (orphan / blob.name).write_bytes(b"committed, but its manifest never was")
        (server.data_dir / "scratch" / "half").write_bytes(b"{")
        shutil.rmtree(server.data_dir / "principals")
        server.start()
        assert client.list() == [trace]
        assert client.summary(trace).kernel_count == 3
        assert stored(server) == [blob]
        assert deletions(server) == {orphan.name: "unfinished"}
        assert not list((server.data_dir / "scratch").iterdir())


def test_quota_and_limit_refuse_until_a_deletion_makes_room(tmp_path, write):
    a, b, c = (write(kineto(padding=name * 40_000), name) for name in "abc")
    tokens = write(b"a" * 16 + b" alice\n" + b"b" * 16 + b" bob\n", "tokens")
    flags = "--quota=100kB", "--storage-limit=110kB", f"--token-file={tokens}"
    with (
        running("profiles", tmp_path, *flags) as server,
        ProfilesClient(server.address, token="a" * 16) as alice,
        ProfilesClient(server.address, token="b" * 16) as bob,
    ):
        pair = alice.upload(a, b)
        assert server.metric("tensoryard_profiles_storage_used_bytes") == 2 * a.stat().st_size
        assert server.metric("tensoryard_profiles_storage_limit_bytes") == 110_000
        packed = write(zipped({"t": c.read_bytes()}))
        for client, path, flag in (
            (alice, c, "quota"),
            (bob, c, "storage-limit"),
            (alice, packed, "quota"),
        ):
            with pytest.raises(errors.ResourceExhausted, match=f"Delete.*--{flag}") as error:
                client.upload(path)
            assert error.value.reason == "STORAGE_FULL"
        alice.delete(pair)
        assert stored(server) == cached(server) == []
        assert server.metric("tensoryard_profiles_storage_used_bytes") == 0
        with pytest.raises(errors.NotFound, match="profile list"):
            alice.summary(pair)
        assert bob.summary(bob.upload(c)).kernel_count == 3


def test_trace_expires_with_all_that_was_made_from_it(tmp_path, write):
    with (
        running("profiles", tmp_path, "--retention=off") as server,
        ProfilesClient(server.address) as client,
    ):
        trace = client.upload(write(kineto()))
        assert not trace.HasField("expire_time")
        assert stored(server)
        assert cached(server)
    with (
        running("profiles", tmp_path, "--retention=0.2s") as server,
        ProfilesClient(server.address) as client,
    ):
        later = client.upload(write(gpu_xplane([("while running", 1)])))
        wait_until(lambda: not (stored(server) or cached(server)))
        assert deletions(server) == dict.fromkeys((trace.trace_id, later.trace_id), "expired")
        assert client.list() == []
        with pytest.raises(errors.NotFound, match="or it has expired"):
            client.get(trace)


def test_results_keep_to_the_cache_and_a_larger_one_is_still_given(tmp_path, write):
    with (
        running("profiles", tmp_path, "--disk-cache=12KiB") as server,
        ProfilesClient(server.address) as client,
    ):
        trace = client.upload(write(kineto([event("kernel", f"k{n}", n, 1) for n in range(400)])))
        assert len(client.convert(trace, "kernels").json()) == 400
        assert sum(path.stat().st_size for path in cached(server)) <= 12 * 1024


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--retention=soon", "not a period"),
        ("--storage=gs://bucket", "is not like s3://BUCKET/PREFIX"),
        ("--storage-endpoint=http://127.0.0.1:1", "needs --storage"),
    ],
)
def test_wrong_storage_flag_is_refused(tmp_path, flag, complaint):
    done = cli(
        "serve", "profiles", "--listen=127.0.0.1:0", "--metrics=off", f"--data-dir={tmp_path}", flag
    )
    assert (done.returncode, complaint in done.stderr) == (1, True), done.stderr


def test_late_retry_of_a_delete_spares_a_new_upload(tmp_path, write):
    path = write(kineto())
    with (
        running("profiles", tmp_path) as server,
        ProfilesClient(server.address) as client,
        closing(Channel("profiles", SERVICE, server.address, {})) as channel,
    ):
        request = pb.DeleteTraceRequest(request_id="once", trace_id=client.upload(path).trace_id)
        channel.call(request, pb.DeleteTraceResponse)
        trace = client.upload(path)
        server.kill()
        server.start()
        channel.call(request, pb.DeleteTraceResponse)
        assert client.list() == [trace]
        request.trace_id = "0" * 32
        with pytest.raises(errors.InvalidArgument) as error:
            channel.call(request, pb.DeleteTraceResponse)
        assert error.value.reason == "REQUEST_ID_REUSED"


def test_principals_see_only_their_own_traces(tmp_path, write):
    tokens = write(b"a" * 16 + b" alice\n" + b"b" * 16 + b" ../bob\n", "tokens")
    with (
        running("profiles", tmp_path, f"--token-file={tokens}") as server,
        ProfilesClient(server.address, token="a" * 16) as alice,
        ProfilesClient(server.address, token="b" * 16) as bob,
    ):
        path = write(kineto())
        trace = alice.upload(path)
        summary = alice.summary(trace)
        assert bob.list() == []
        for ask in (bob.get, bob.summary, bob.tools, bob.delete, lambda t: bob.convert(t, "x")):
            with pytest.raises(errors.NotFound):
                ask(trace)
        bob.delete(bob.upload(path))
        assert (alice.get(trace), alice.summary(trace)) == (trace, summary)


def test_pages_run_newest_first_and_bear_a_deletion(client, server, write):
    ids = [client.upload(write(gpu_xplane([("page", n + 1)]))).trace_id for n in range(4)]
    with closing(Channel("profiles", SERVICE, server.address, {})) as channel:
        first = channel.call(pb.ListTracesRequest(page_size=2), pb.ListTracesResponse)
        client.delete(ids[2])
        request = pb.ListTracesRequest(page_size=2, page_token=first.next_page_token)
        second = channel.call(request, pb.ListTracesResponse)
        assert [trace.trace_id for trace in (*first.traces, *second.traces)] == ids[::-1]
        with pytest.raises(errors.InvalidArgument, match="page_token"):
            channel.call(pb.ListTracesRequest(page_token="2"), pb.ListTracesResponse)


def test_racing_uploads_read_and_store_one_trace(client, server, write):
    path = write(kineto(race=True))
    jobs = server.metric("tensoryard_profiles_jobs_total") or 0
    with ThreadPoolExecutor(4) as threads:
        [trace_id] = {trace.trace_id for trace in threads.map(client.upload, [path] * 4)}
    assert [trace.trace_id for trace in client.list()].count(trace_id) == 1
    assert server.metric("tensoryard_profiles_jobs_total") == jobs + 1


@pytest.mark.parametrize("trace_id", ["", "../format", "A" * 32, "0" * 32 + "\n"])
def test_malformed_id_names_no_file(client, trace_id):
    for ask in (client.get, client.delete, client.summary, client.tools):
        with pytest.raises(errors.InvalidArgument, match="is not a trace id"):
            ask(trace_id)
