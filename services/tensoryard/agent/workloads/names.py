"""The names that people know containers and pods by, from sources that workloads cannot write."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tensoryard.api.memory.v1.workload_pb2 import Identity

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Names:
    """Adds the names of a workload's container and pod to its identity when it attaches."""

    docker_socket: Path | None
    pod_logs: Path

    def add_to(self, identity: Identity) -> None:
        if identity.container_id and self.docker_socket:
            self._ask_docker(identity)
        if identity.pod_uid:
            # The kubelet keeps a folder NAMESPACE_NAME_UID for each pod, and names have no "_".
            for folder in self.pod_logs.glob(f"*_*_{identity.pod_uid}"):
                identity.pod_name = "/".join(folder.name.split("_")[:2])

    def _ask_docker(self, identity: Identity) -> None:
        import docker

        try:
            with docker.APIClient(f"unix://{self.docker_socket}", timeout=2) as engine:
                container = engine.inspect_container(identity.container_id)
        except (docker.errors.DockerException, OSError) as error:
            _log.warning(
                "no container name", extra={"container": identity.container_id, "error": str(error)}
            )
            return
        identity.container_name = container["Name"].removeprefix("/")
        identity.container_labels.update(container["Config"]["Labels"] or {})
