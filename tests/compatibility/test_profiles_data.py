"""Today's converter on a data folder in which a release's converter stored traces and results."""

import gzip

import pytest

from tensoryard import ProfilesClient
from tests.profiles.traces import kineto, tarred, tpu_xplane
from tests.servers import Server

pytestmark = pytest.mark.slow

RANKS = {
    f"rank{rank}.json": kineto(distributedInfo={"rank": rank, "world_size": 2}) for rank in (0, 1)
}
UPLOADS = {
    "whole.json.gz": gzip.compress(kineto()),
    "cut-off.json": kineto()[:-100],
    "ranks.tar.gz": tarred(RANKS),
    "host.xplane.pb": tpu_xplane([100, 120, 110]),
}


@pytest.mark.filterwarnings("ignore::tensoryard.errors.ProfileWarning")
def test_stored_traces_open_whole(release, tmp_path):
    server = Server("profiles", tmp_path)
    try:
        release.start(server)
        with ProfilesClient(server.address) as client:
            steps = {}
            for name, data in UPLOADS.items():
                (tmp_path / name).write_bytes(data)
                trace = client.upload(tmp_path / name)
                steps[name] = trace.trace_id, client.summary(trace).step_times_us
            listed = client.list()
        server.stop()

        server.start()
        with ProfilesClient(server.address) as client:
            for trace in listed:
                trace.ClearField("expire_time")  # Traces are now kept until they are deleted.
            assert client.list() == listed
            assert len(listed) == len(UPLOADS)
            for name, (trace_id, step_times_us) in steps.items():
                summary, tools = client.summary(trace_id), client.tools(trace_id)
                assert summary.step_times_us == step_times_us != []
                # The release's cached summary cannot say this, so it must not be served.
                assert bool(summary.losses) == (name == "cut-off.json")
                client.delete(trace_id)
                fresh = client.upload(tmp_path / name)
                assert fresh.trace_id == trace_id
                assert (client.summary(fresh), client.tools(fresh)) == (summary, tools)
    finally:
        server.stop()
