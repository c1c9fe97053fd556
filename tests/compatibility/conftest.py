import pytest

from tests.compatibility.releases import COMMITS, Release


@pytest.fixture(scope="session", params=COMMITS, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))
