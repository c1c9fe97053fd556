"""The released commits of releases.txt, taken from git."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from unittest import mock

import pytest

from tests.jobs import ROOT

COMMITS = Path(__file__).with_name("releases.txt").read_text().split()


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)


class Release:
    """A release's files, and an interpreter whose `tensoryard` is theirs, for the tests here."""

    def __init__(self, commit, folder):
        self.root, self.python = folder / "tree", folder / "venv/bin/python"
        if (archive := git("archive", commit)).returncode:
            pytest.fail(
                f"This clone lacks a released commit. Run: git fetch origin {commit}\n"
                f"{archive.stderr.decode()}",
                pytrace=False,
            )
        self.root.mkdir()
        subprocess.run(["tar", "-x"], cwd=self.root, input=archive.stdout, check=True)
        # An editable install's import hook beats PYTHONPATH. It starts from a .pth file, and
        # Python reads none in a folder that another .pth file names.
        venv.create(folder / "venv", symlinks=True)
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "release.pth").write_text(
            f"{self.root / 'services'}\n{sysconfig.get_path('purelib')}\n"
        )

    def start(self, server):
        """Starts a stopped `Server` on the release's code. Its next start is on today's again."""
        log_path = server.folder / "release.log"
        env = server.env | {"PYTHONVERBOSE": "1"}  # logs the file of each import
        with (
            mock.patch("sys.executable", str(self.python)),
            mock.patch.multiple(server, env=env, log_path=log_path),
        ):
            server.start()
        log = log_path.read_text()
        service = f"{self.root}/services/tensoryard/{server.name}/service.py"
        assert service in log, f"The server did not import {service}."
        assert f"{ROOT}/services/" not in log, "The server imported some of today's code."


def run(*command, cwd, env=None):
    """Returns what the command printed. `python` and `tensoryard` are today's."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | (env or {})
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
