"""Builds the Dockerfile's images with Buildah, with no registry and no Docker engine."""

import json
import shutil
import subprocess
import sys

from ops.lock import CPU, GPU
from tests.support.server import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]
# NVIDIA's own wheels of what FlashInfer compiles with, in the version of the real base.
TOOLKIT = "cuda-toolkit[cccl,crt,cublas,cudart,curand,nvcc,nvrtc,nvvm]==13.0.2"


class Image:
    """A container of one of the Dockerfile's targets."""

    def __init__(self, target, work):
        self.target = target
        self._work = work
        self._buildah = ["buildah", "--storage-driver=vfs"]
        self._buildah += [f"--root={work}/root", f"--runroot={work}/run"]

    def __enter__(self):
        debian = ["mmdebstrap", "--quiet", "--variant=minbase", "bookworm", self._work / "base.tar"]
        with subprocess.Popen(debian) as bootstrap:
            self._download_wheels()
        assert bootstrap.returncode == 0
        self._make_base()
        build = ["bud", "--isolation=chroot", "--format=docker", "--pull-never"]
        build += [f"--target={self.target}", f"--volume={self._work}/wheels:/wheels:ro"]
        build += [f"--build-arg={self.target.upper()}_BASE=localhost/base"]
        build += ["--build-arg=PIP_SOURCES=--quiet --no-index --find-links /wheels"]
        subprocess.run([*self._buildah, *build, "--tag=appliance", ROOT], check=True)
        inspected = json.loads(self._run("inspect", "--type=image", "appliance"))
        self.config = inspected["Docker"]["config"]
        self._container = self._run("from", "--pull-never", "appliance")
        return self

    def __exit__(self, *_):
        self._run("rm", "--all")
        self._run("rmi", "--all", "--force")

    def inside(self, *options):
        """The prefix of a command line that runs it in the container."""
        return [*self._buildah, "run", "--isolation=chroot", *options, self._container, "--"]

    def _run(self, *args):
        return subprocess.check_output([*self._buildah, *args], text=True).strip()

    def _download_wheels(self):
        download = [*PIP, "download", "--only-binary=:all:", "--python-version=3.11"]
        download += ["--dest", self._work / "wheels"]
        if self.target == "gpu":
            subprocess.run([*download, "--no-deps", "-r", ROOT / GPU.path], check=True)
            subprocess.run([*download, "hatchling"], check=True)
        else:
            subprocess.run([*download, "-c", ROOT / CPU.path, ROOT, "hatchling"], check=True)

    def _make_base(self):
        base = self._run("from", "scratch")
        self._run("add", "-q", base, self._work / "base.tar", "/")
        if self.target == "gpu":
            self._run("copy", "-q", base, _cuda_toolkit(self._work), "/usr/local/cuda")
            self._run("config", "--env=PATH=/usr/local/cuda/bin:/usr/sbin:/usr/bin", base)
        self._run("commit", "-q", "--rm", base, "base")


def _cuda_toolkit(work):
    """A stand-in for /usr/local/cuda of NVIDIA's `devel` image."""
    subprocess.run([*PIP, "install", "--target", work / "toolkit", TOOLKIT], check=True)
    home = work / "toolkit/nvidia/cu13"
    libraries = home / "lib64"
    (libraries / "stubs").mkdir(parents=True)
    shutil.copy(home / "lib/libcudart.so.13", libraries)
    (libraries / "libcudart.so").symlink_to("libcudart.so.13")
    shutil.rmtree(home / "lib")  # Of the other libraries, only the headers are used.
    # The driver's library comes from the host at run time. The linker needs only its name.
    stub = ["gcc", "-shared", "-xc", "/dev/null", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*stub, "-o", libraries / "stubs/libcuda.so"], check=True)
    return home
