"""Who may read the series that name workloads and their owners."""

import urllib.error

import pytest

from tests.rpc.probe import Probe
from tests.servers import wait_until
from tests.users import as_stranger, needs_root

TOKEN = "s" * 16


def sees_names(probe, token=None):
    names = {sample.name for sample in probe.metrics(token)}
    assert "tensoryard_rpc_in_flight" in names
    return "probe_named" in names


def test_under_tokens_names_need_a_token_that_is_in_force(tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"{TOKEN} prometheus metrics\n")
    with Probe(tmp_path, f"--token-file={tokens}", "--insecure") as probe:
        assert (sees_names(probe), sees_names(probe, TOKEN)) == (False, True)
        for path in ("", "metrics?name[]=probe_named", "metrics?x=1"):
            assert "secret-job" not in probe.page(path)
        tokens.write_text("")

        def refused():
            try:
                probe.page("metrics", TOKEN)
            except urllib.error.HTTPError as error:
                return error.code

        assert wait_until(refused) == 401
        assert probe.page("healthz") == "SERVING\n"


@needs_root
@pytest.mark.parametrize("flag", ["--metrics=127.0.0.1:0", "--metrics=[::1]:0", "--insecure"])
def test_with_no_tokens_names_are_for_the_servers_own_user(tmp_path, flag):
    with Probe(tmp_path, flag) as probe:
        assert sees_names(probe)
        with as_stranger():
            assert sees_names(probe) == (flag == "--insecure")
            assert probe.page("healthz") == "SERVING\n"
