"""A real S3 server, SeaweedFS, on loopback, with explicit credentials."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest
import s3fs

from tests.servers import wait_until

KEY, SECRET = "tensoryard", "only-for-this-test"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_SESSION_TOKEN": "",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of the server, which has the bucket `traces`."""
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    config = {"identities": [identity | {"actions": ["Admin", "Read", "Write", "List"]}]}
    (folder / "s3.json").write_text(json.dumps(config))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = _free_ports(len(names))
    command = ["weed", "server", "-s3", f"-s3.config={folder}/s3.json", f"-dir={folder}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=16"]
    command += ["-volume.max=20", *(f"-{n}={p}" for n, p in zip(names, ports, strict=True))]
    # Depending on its version, it would also report usage to its makers and open catalogue ports.
    usage = subprocess.run(["weed", "server", "-h"], capture_output=True, text=True).stderr
    extras = ("-master.telemetry=false", "-s3.port.iceberg=0", "-s3.port.lance=0")
    command += [flag for flag in extras if flag.partition("=")[0] in usage]
    with (
        pytest.MonkeyPatch.context() as patch,
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as weed,
    ):
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        endpoint = f"http://127.0.0.1:{ports[0]}"
        files = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
        )

        def ready():
            assert weed.poll() is None, (folder / "log").read_text()[-2000:]
            with suppress(Exception):
                socket.create_connection(("127.0.0.1", ports[0])).close()
                files.makedirs("traces", exist_ok=True)
                return files.pipe_file("traces/ready", b"yes") or True

        try:
            wait_until(ready, timeout=120)
            yield files
        finally:
            weed.kill()
