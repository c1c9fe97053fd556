"""The environment of scripts/gpu_run.py, on a machine that has its own torch, JAX and cmake.

download WHEELS VERSION   with a network: fetches what a stock CUDA image lacks, for that Python
create WHEELS VENV        on the GPU machine: builds Tensoryard beside its torch, offline if it can
"""

import hashlib
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PLATFORMS = [
    *(f"manylinux_2_{minor}_x86_64" for minor in (28, 27, 17)),
    "manylinux2014_x86_64",
]
# These come without their dependencies. The cloud SDKs among those would triple the wheels' size,
# and an image for machine learning has the rest.
BARE = ("torchax", "xprof", "msgspec", "s3fs")


def requirements() -> tuple[list[str], list[str]]:
    """Those to install with their dependencies, and those without."""
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, groups = config["project"], config["dependency-groups"]
    extras = project["optional-dependencies"]
    whole = [*project["dependencies"], *extras["server"], *extras["agent"], *groups["test"]]
    whole += [each for each in groups["cuda"] if str(each).startswith("torch-memory-saver")]
    whole += ["pytest-xdist", config["build-system"]["requires"][0]]  # cuda.h comes from the image
    bare = [each for each in extras["executor"] + extras["profiles"] if each.startswith(BARE)]
    return [each for each in whole if not each.startswith("tensoryard")], [*bare, "gviz-api"]


def pip(*arguments: object, python: Path | None = None) -> None:
    target = ["--python", str(python)] if python else []
    command = [sys.executable, "-m", "pip", *target, "--quiet", "--disable-pip-version-check"]
    subprocess.run([*command, *map(str, arguments)], check=True)


def download(wheels: str, version: str) -> None:
    for old in Path(wheels).glob("*.whl"):
        old.unlink()
    flags = [f"--python-version={version}", *(f"--platform={name}" for name in PLATFORMS)]
    whole, bare = requirements()
    for wanted in (whole, ["--no-deps", *bare]):
        pip("download", "--only-binary=:all:", f"--dest={wheels}", *flags, *wanted)


def inputs_digest() -> str:
    """Of contents, since copying a checkout to another machine changes its files' times."""
    files = [ROOT / "pyproject.toml", Path(__file__), *sorted((ROOT / "native").rglob("*"))]
    contents = b"".join(path.read_bytes() for path in files if path.is_file())
    return hashlib.sha256(f"{ROOT} {sys.executable}".encode() + contents).hexdigest()


def create(wheels: str, folder: str) -> None:
    stamp, digest = Path(folder, "ready"), inputs_digest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    venv.create(folder, clear=True, symlinks=True)
    python = Path(folder, "bin/python").absolute()
    # --system-site-packages would miss the image's torch if that is in a venv itself.
    (packages,) = Path(folder).glob("lib/python*/site-packages")
    (packages / "image.pth").write_text("\n".join(site.getsitepackages()))
    # Some wheels install a package called "tests", which would hide our folder of that name.
    (packages / "tests").mkdir()
    (packages / "tests/__init__.py").write_text(f"__path__ = [{str(ROOT / 'tests')!r}]\n")

    offline = ["--no-index", f"--find-links={wheels}"] if Path(wheels).is_dir() else []
    whole, bare = requirements()
    for wanted in (whole, ["--no-deps", *bare]):
        pip("install", "--no-compile", "--no-warn-conflicts", *offline, *wanted, python=python)
    build = ["--no-build-isolation", "--no-deps", "--no-index"]
    build.append(f"-Ccmake.define.CMAKE_PREFIX_PATH={';'.join(site.getsitepackages())}")
    build.append("-Ccmake.define.CMAKE_CXX_FLAGS=-w")  # Another compiler's warning is no failure.
    pip("install", *build, "--editable", ROOT, python=python)
    stamp.write_text(digest)


if __name__ == "__main__":
    {"download": download, "create": create}[sys.argv[1]](*sys.argv[2:])
