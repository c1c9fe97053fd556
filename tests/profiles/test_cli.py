import gzip
import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest

from tests.profiles.traces import event, gpu_xplane, kineto, step
from tests.servers import cli
from tests.users import as_stranger


def test_summary_of_a_file_needs_no_server_and_leaves_nothing(write, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    done = cli("profile", "summary", write(kineto()), "--json", env={"TMPDIR": str(scratch)})
    summary = json.loads(done.stdout)
    assert (summary["kernel_count"], summary["kernel_time_us"]) == (3, 42.003)
    assert summary["step_times_us"] == [100.5, 90]
    assert (done.returncode, done.stderr, list(scratch.iterdir())) == (0, "", [])


def test_a_stored_trace_from_upload_to_delete(server, write, tmp_path):
    def profile(*words):
        done = cli("profile", *words, env={"TENSORYARD_PROFILES": server.address})
        assert done.returncode == 0, done.stderr
        return done.stdout

    trace_id = profile("upload", write(gpu_xplane([("gemm", 1500)]), "host.xplane.pb")).strip()
    [row] = [line.split() for line in profile("list").splitlines() if trace_id in line]
    assert (row[1], row[-1]) == ("xplane", "host.xplane.pb")
    assert "kernel_stats" in profile("tools", trace_id).split()
    assert "Kernels  1, 1.50 ms in all" in profile("summary", trace_id)
    profile("convert", trace_id, "--tool=kernel_stats", "-o", tmp_path / "out")
    assert (tmp_path / "out").read_text() == profile("convert", trace_id, "--tool=kernel_stats")
    assert "gemm" in (tmp_path / "out").read_text()
    profile("delete", trace_id)
    assert trace_id not in [t["trace_id"] for t in json.loads(profile("list", "--json"))["traces"]]


def test_names_stay_text(server, write):
    name = "\x1b]0;title\x07[bold]op[/]\n:smile:é"
    path = write(kineto([event("cpu_op", name, 0, 1)], deviceProperties=[{"name": name}]))
    env = {"PYTHONIOENCODING": "ascii"}
    output = cli("profile", "summary", path, "--address", server.address, env=env).stdout
    assert output.count(r"\x1b]0;title\x07[bold]op[/]\n:smile:\xe9") == 2
    assert "\x1b" not in output


def test_bad_file_gives_one_line(server, write):
    done = cli("profile", "summary", write(b"", "x.json"), "--address", server.address)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: 'x.json' is empty.")
    assert done.stderr.count("\n") == 1


def _run(kernel_us, step_us, steps=2, **fields):
    events = []
    for number in range(steps):
        at = number * step_us
        events += [step(number, at, step_us), event("cpu_op", "aten::mm", at, 5)]
        events += [event("kernel", name, at, us, 7) for name, us in kernel_us.items()]
    return kineto(events, **fields)


def test_diff_ranks_what_got_slower_per_step_and_gates(server, write):
    before = write(_run({"gemm": 50, "relu": 10, "old": 5, "same": 1}, 100), "before")
    after = write(_run({"gemm": 52, "relu": 18, "new": 1, "same": 1}, 110, steps=5), "after")

    def diff(*words):
        return cli("profile", "diff", "--address", server.address, *words)

    done = diff(before, after, "--json", "--fail-above=10")
    found = json.loads(done.stdout)
    assert [(row["name"], row["delta_us"], row["percent"]) for row in found["kernels"]] == [
        ("relu", 8, 80),
        ("gemm", 2, 4),
        ("new", 1, None),
        ("old", -5, -100),
    ]
    assert (done.returncode, found["ops"], found["totals"][0]["percent"]) == (0, [], 10)
    done = diff(before, after, "--fail-above=9.5")
    assert (done.returncode, done.stderr) == (
        3,
        "failed: the median step grew 10.0%, and --fail-above is 9.5%.\n",
    )
    assert done.stdout.index("relu") < done.stdout.index("gemm") < done.stdout.index("FASTER")


def test_diff_of_unlike_traces_says_so(client, write):
    stepped = client.upload(write(_run({"gemm": 50}, 100)))
    plain = client.upload(write(kineto([event("kernel", "gemm", 0, 150)], deviceProperties=[])))
    diff = client.diff(stepped, plain)
    assert [(each.name, each.percent) for each in diff.regressions(49)] == [("kernel time", 50)]
    assert [
        "Only one trace marks steps" in w or "devices differ" in w for w in diff.warnings[1:]
    ] == [True] * 2
    assert not client.diff(stepped, stepped).regressions(0)


def test_csv_and_report_are_written(server, write, tmp_path):
    def profile(*words):
        return cli("profile", *words, write(kineto()), "--address", server.address, cwd=tmp_path)

    lines = profile("convert", "--tool=kernels", "--encoding=csv").stdout.splitlines()
    assert lines[:2] == ['"name","count","time_us","launched_by"', '"gemm",2,40.001,"aten::addmm"']
    assert profile("report").stdout == "report.html\n"
    assert "aten::addmm" in (tmp_path / "report.html").read_text()
    done = profile("report", "-o", tmp_path / "absent" / "r.html")
    assert (done.returncode, done.stderr.startswith("error: Cannot write")) == (1, True)


@pytest.mark.parametrize(
    "data", [kineto(viewed=1), gpu_xplane([("gemm", 1)])], ids=["PyTorch", "XPlane"]
)
def test_view_serves_xprof_on_loopback_until_stopped(server, write, tmp_path, data):
    (scratch := tmp_path / "scratch").mkdir()
    words = ["profile", "view", write(data, "my host"), "--no-browser", "--address", server.address]
    command, env = (
        [sys.executable, "-m", "tensoryard", *words],
        os.environ | {"TMPDIR": str(scratch)},
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as view:
        try:
            url = re.search(r"http://\S+", view.stdout.readline())[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"<html" in gzip.decompress(opener.open(url).read())
            with opener.open(f"{url}data?run=trace&tag=kernel_stats&host=0_my_host") as reply:
                assert b"gemm" in gzip.decompress(reply.read())
            if os.geteuid() == 0:
                with as_stranger(), pytest.raises(urllib.error.HTTPError, match="403"):
                    opener.open(url)
            [xprof] = psutil.Process(view.pid).children()
            assert {each.laddr.ip for each in xprof.net_connections()} == {"127.0.0.1"}
            assert xprof.environ()["NO_GCE_CHECK"] == "true"
        finally:
            view.terminate()
    assert (view.returncode, xprof.is_running(), list(scratch.iterdir())) == (0, False, [])


def test_client_loads_nothing_of_the_service():
    code = "import sys, tensoryard; tensoryard.ProfilesClient; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tensoryard.client.profiles.client" in modules
    assert not {"tensoryard.profiles", "xprof", "numpy", "msgspec"} & set(modules)
