import gzip
import json
import re
import shutil

import pytest
from xprof.convert import raw_to_tool_data

from tensoryard import ProfilesClient, errors
from tensoryard.profiles.outputs.tables import xprof_rows
from tensoryard.profiles.tools import XPROF_TOOLS
from tests.profiles.traces import gpu_xplane, hlo_plane, public, ranking, tpu_ops_xplane, tpu_xplane
from tests.servers import running


def direct(path, folder, tool, module=None):
    """What xprof gives by itself, in a fresh folder."""
    folder.mkdir()
    paths = [str(shutil.copyfile(path, folder / "host0.xplane.pb"))]
    raw_to_tool_data.xspace_to_tool_names(paths)
    options = {"module_name": module, "type": "long_txt"}
    parameters = {"module_name": module, "memory_space": "0", "graph_viewer_options": options}
    parameters |= {"host": "ALL_HOSTS", "hosts": ["host0"]}
    data, _ = raw_to_tool_data.xspace_to_tool_data(paths, tool, parameters)
    return data.encode() if isinstance(data, str) else data


_VARYING = ("bind_id", "flow", "memoryProfileSnapshots")


def unordered(value):
    """xprof lists some things in the order of a hash table, which differs between processes.

    So do the ids that it makes up for the timeline's arrows, and which of several equal
    allocations it gives as the example.
    """
    if isinstance(value, list):
        return sorted(map(json.dumps, map(unordered, value)))
    if isinstance(value, dict):
        return {key: unordered(value[key]) for key in sorted(value) if key not in _VARYING}
    return value


def test_every_tool_of_a_recorded_trace_equals_xprof(client, jax_logdir, tmp_path):
    [path] = jax_logdir.rglob("*.xplane.pb")
    trace = client.upload(jax_logdir)
    assert [file.name for file in trace.files] == [path.name]
    offered = client.tools(trace)
    assert {"overview_page", "trace_viewer", "memory_viewer", "graph_viewer"} <= {*offered.tools}
    [layer] = [module for module in offered.modules if "layer" in module]
    for tool in XPROF_TOOLS.keys() & offered.tools:
        module = layer if tool in ("memory_viewer", "graph_viewer") else None
        result = client.convert(trace, tool, module=module)
        expected = direct(path, tmp_path / tool, tool, module)
        if tool == "graph_viewer":
            assert (result.content_type, result.data) == ("text/plain", expected)
            assert b"HloModule jit_layer" in expected
        else:
            assert result.content_type == "application/json"
            assert unordered(result.json()) == unordered(json.loads(expected)), tool


def test_recorded_cpu_trace_has_steps_and_ops(client, jax_logdir):
    from jax.profiler import ProfileData

    [path] = jax_logdir.rglob("*.xplane.pb")
    planes = ProfileData.from_file(str(path)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    ops = [event for event in events if "hlo_op" in dict(event.stats)]
    summary = client.summary(client.upload(path))
    assert len(summary.step_times_us) == 3
    assert {row.name for row in summary.top_ops} == {event.name for event in ops} != set()
    total_ns = sum(event.duration_ns for event in ops)
    assert sum(row.time_us for row in summary.top_ops) == pytest.approx(total_ns / 1000, abs=0.1)


@pytest.mark.parametrize(("path", "expected"), public("xplane"))
def test_public_trace_gives_xprofs_figures(client, path, expected, tmp_path):
    truth, trace = expected["xprof"], client.upload(path)
    offered = set(client.tools(trace).tools)
    assert offered & XPROF_TOOLS.keys() <= {*truth["tools"], "trace_viewer", "pod_viewer"}
    for tool in ("kernel_stats", "hlo_stats"):
        assert (tool in offered) == bool(truth[tool]["rows"])
    assert ("input_pipeline_analyzer" in offered) == bool(truth["steps"])

    summary = client.summary(trace, top=1000)
    assert summary.kernel_count == truth["kernel_stats"]["occurrences"]
    assert summary.kernel_time_us == pytest.approx(truth["kernel_stats"]["total_us"], rel=1e-12)
    assert list(summary.devices) == [truth["run_environment"]["device_type"]]
    assert len(summary.step_times_us) == truth["steps"]
    assert summary.ranks[0].peak_memory_bytes == max(map(int, truth["memory_peak_bytes"].values()))
    mean_ms = sum(summary.step_times_us) / max(truth["steps"], 1) / 1000
    assert mean_ms == pytest.approx(float(truth["steptime_ms_average"]), abs=0.05)
    if truth["hlo_stats"]["rows"]:
        total = sum(row.time_us for row in summary.top_ops)
        assert total == pytest.approx(truth["hlo_stats"]["total_self_us"])
        assert summary.top_ops[0].name == truth["hlo_stats"]["top"][0]["hlo_op_name"]


@pytest.mark.slow
@pytest.mark.parametrize(("path", "expected"), public("xplane"))
def test_every_tool_of_a_public_trace_equals_xprof(client, path, expected, tmp_path):
    trace = client.upload(path)
    modules = client.tools(trace).modules
    for tool, about in XPROF_TOOLS.items():
        if "module" not in about.options or modules:
            module = modules[-1] if "module" in about.options else None
            ours, theirs = (
                client.convert(trace, tool, module=module),
                direct(path, tmp_path / tool, tool, module),
            )
            if tool == "graph_viewer":
                assert ours.data == theirs
            else:
                assert unordered(ours.json()) == unordered(json.loads(theirs)), tool
    timeline = client.convert(trace, "trace_viewer").json()["traceEvents"]
    assert len(timeline) == expected["xprof"]["trace_viewer_entries"]


def test_options_reach_xprof(client, jax_logdir):
    trace = client.upload(jax_logdir)
    text = client.convert(trace, "graph_viewer", module="jit_layer").data.decode()
    node = re.search(r"%(dot[\w.]*) = ", text)[1]
    graph = client.convert(trace, "graph_viewer", module="jit_layer", node=node)
    assert (graph.content_type, graph.data.split()[0]) == ("text/vnd.graphviz", b"digraph")
    assert node.encode() in graph.data
    assert "byCategory" in client.convert(trace, "op_profile", grouping="category").json()
    coarse = client.convert(trace, "trace_viewer@", resolution=100)
    assert "too short to see in 100 pixels" in coarse.warnings[0]


def test_tpu_time_is_divided_by_what_each_op_does(client, write):
    ops = [("%while.1 = ()", 0, 100), ("%fusion.1 = f32[] all-reduce", 0, 40)]
    ops += [("%all-gather.2 = f32[]", 40, 30), ("%copy-done = f32[]", 80, 20)]
    found = client.summary(client.upload(write(tpu_ops_xplane(ops)))).breakdown
    assert (found.compute_us, found.communication_us, found.copy_us, found.idle_us) == (
        40,
        30,
        20,
        10,
    )


def test_tpu_step_is_the_sum_of_its_parts(client, write):
    summary = client.summary(client.upload(write(tpu_xplane([5000, 5001, 4002]))))
    assert list(summary.step_times_us) == [5000, 5001, 4002]


def kernel_names(result):
    return [row["kernel_name"] for row in xprof_rows(result.json())]


def test_traces_and_files_never_get_each_others_results(client, write):
    first = write(gpu_xplane([("first", 5)]), "a")
    second = write(gzip.compress(gpu_xplane([("second", 7)])), "b")
    assert kernel_names(client.convert(client.upload(first), "kernel_stats")) == ["first"]
    assert kernel_names(client.convert(client.upload(second), "kernel_stats")) == ["second"]

    both = client.upload(first, second)
    assert ranking(client.summary(both).top_kernels) == [("second", 1, 7), ("first", 1, 5)]
    assert kernel_names(client.convert(both, "kernel_stats", file_index=0)) == ["first"]
    assert kernel_names(client.convert(both, "kernel_stats")) == ["second", "first"]
    with pytest.raises(errors.InvalidArgument, match=r"takes one file.*from 0 to 1"):
        client.convert(both, "memory_profile")
    with pytest.raises(errors.InvalidArgument, match="has no file 2"):
        client.convert(both, "kernel_stats", file_index=2)


def test_rows_that_xprof_drops_are_owned_up_to(client, write):
    trace = client.upload(write(gpu_xplane([(f"kernel{n}", n + 1) for n in range(1200)])))
    result = client.convert(trace, "kernel_stats")
    assert len(kernel_names(result)) == 1000
    assert "only the 1000 longest" in result.warnings[0]
    summary = client.summary(trace)
    assert (summary.kernel_count, summary.kernel_time_us) == (1200, 1200 * 1201 / 2)
    assert ranking(summary.top_kernels)[0] == ("kernel1199", 1, 1200)


def test_trace_viewer_ignores_an_event_limit_in_the_environment(tmp_path, write):
    path = write(gpu_xplane([(f"kernel{n}", 1) for n in range(50)]))
    with (
        running("profiles", tmp_path, env={"TF_PROFILER_TRACE_VIEWER_MAX_EVENTS": "5"}) as server,
        ProfilesClient(server.address) as client,
    ):
        data = client.convert(client.upload(path), "trace_viewer").data
    assert len(re.findall(rb'"kernel\d+"', data)) == 50


@pytest.mark.parametrize(
    ("tool", "module", "complaint"),
    [
        ("../overview_page", None, "no tool.*choose from: overview_page"),
        ("memory_viewer", None, "needs a module. Choose from: .*jit_layer"),
        ("memory_viewer", "../host0", "no module '../host0'"),
        ("overview_page", "jit_layer", "takes no module"),
    ],
)
def test_wrong_tool_or_module_lists_the_right_ones(client, jax_logdir, tool, module, complaint):
    with pytest.raises(errors.Error, match=complaint):
        client.convert(client.upload(jax_logdir), tool, module=module)


def test_xprofs_own_error_text_reaches_the_caller(client, server, write):
    trace = client.upload(write(gpu_xplane([("k", 1)]) + hlo_plane("hollow")))
    assert list(client.tools(trace).modules) == ["hollow(1)"]
    with pytest.raises(errors.Internal, match=r"XProf could not make graph_viewer: \w+") as error:
        client.convert(trace, "graph_viewer")
    assert error.value.reason == "CONVERSION_FAILED"
    assert "no reason given" not in str(error.value)
    assert str(server.data_dir) not in str(error.value)


def test_a_repeat_is_served_from_the_cache(client, server, write):
    trace = client.upload(write(gpu_xplane([("cached", 3)])))
    first = client.convert(trace, "kernel_stats")
    jobs = server.metric("tensoryard_profiles_jobs_total")
    hits = server.metric("tensoryard_profiles_cache_lookups_total", outcome="hit") or 0
    assert client.convert(trace, "kernel_stats") == first
    assert server.metric("tensoryard_profiles_jobs_total") == jobs
    assert server.metric("tensoryard_profiles_cache_lookups_total", outcome="hit") > hits
