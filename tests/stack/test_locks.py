"""The images' pins are what the resolver makes of pyproject.toml today."""

import shutil
from subprocess import CalledProcessError

import pytest

from ops.lock import CPU, GPU, resolve
from tests.support.server import ROOT

pytestmark = pytest.mark.stack


@pytest.fixture
def project(tmp_path):
    for name in "pyproject.toml", CPU.path, GPU.path:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("lock", [CPU, GPU], ids=["cpu", "gpu"])
def test_the_lock_is_current(project, lock):
    resolve(lock, project)
    assert (project / lock.path).read_text() == (ROOT / lock.path).read_text(), "make lock"


def test_the_gpu_lock_is_complete_and_has_wheels_for_the_python_of_cudas_base(project):
    resolve(GPU, project, ["--only-binary=:all:"], python="3.12")
    assert (project / GPU.path).read_text() == (ROOT / GPU.path).read_text()


def test_a_pin_that_pyproject_rules_out_does_not_survive(project):
    path = project / GPU.path
    path.write_text("huggingface-hub==1.33.0\n" + path.read_text().replace("huggingface-hub", "#"))
    resolve(GPU, project)
    assert "huggingface-hub==1.33.0" not in path.read_text()


def test_requirements_that_conflict_are_not_resolved(project):
    path = project / "pyproject.toml"
    path.write_text(path.read_text().replace('"torch>=2.11"', '"torch>=2.12"'))
    with pytest.raises(CalledProcessError):
        resolve(GPU, project)
