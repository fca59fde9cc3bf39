"""The build's decisions, with a mock driver, mock compilers and mock packages."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import Distribution
from pathlib import Path
from types import SimpleNamespace

import pytest

from build_support import architectures, compilers, cuda, fetching, nvidia_packages
from ogl_ext.kernels import backend, loader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mocks are for Linux")
ROOT = Path(__file__).parents[1]
SETTINGS = ("OGL_CUDA", "OGL_CUDA_DRIVER", "TORCH_CUDA_ARCH_LIST", "CXX", "CUDACXX")


def nvcc_script(release="13.0", error=None):
    return f"""#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
  --list-gpu-arch) echo compute_60 compute_75 compute_100 compute_80 compute_86 compute_110 ;;
  *) {f"echo '{error}' >&2; exit 1" if error else "true"} ;;
esac
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


class Machine:
    """It starts with a C++ compiler, and with no driver, toolkit or package of NVIDIA's."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch = folder, monkeypatch
        self.site = folder / "site"
        for name in SETTINGS:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("CXX", "true")
        monkeypatch.setattr(cuda, "DRIVER_LIBRARY", str(folder / "libcuda.so.1"))
        monkeypatch.setattr(cuda, "FETCH_FAILURE", folder / "build" / "failure.txt")
        monkeypatch.setattr(compilers, "find_nvcc", lambda: None)
        monkeypatch.setattr(sys, "path", [p for p in sys.path if "-packages" not in p])
        sys.path.append(str(self.site))

    def add_driver(self, version, status=0):
        source = f"int cuDriverGetVersion(int* v) {{ *v = {version}; return {status}; }}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", cuda.DRIVER_LIBRARY]
        subprocess.run(command, input=source, text=True, check=True)

    def add_toolkit(self, **kind):
        nvcc = write_program(self.folder / "nvcc", nvcc_script(**kind))
        self.patch.setattr(compilers, "find_nvcc", lambda: nvcc)

    def add_packages(self, major, **kind):
        echo = '#!/bin/sh\necho "$0" "$@"\n'
        contents = {
            "nvidia-cuda-nvcc": {
                "cu13/bin/nvcc": nvcc_script(**kind),
                "cu13/bin/ptxas": echo,
                "cu13/bin/fatbinary": echo,
            },
            "nvidia-cuda-runtime": {"cu13/lib/libcudart_static.a": "13"},
            "nvidia-cuda-runtime-cu12": {"cuda_runtime/lib/libcudart_static.a": "12"},
            "nvidia-cuda-nvcc-cu12": {
                "cuda_nvcc/bin/ptxas": echo,
                "cuda_nvcc/include/crt/host_runtime.h": "#define __cudaLaunch(fun) body",
            },
        }
        for name, version in releases(major):
            files = {f"nvidia/{path}": text for path, text in contents.get(name, {}).items()}
            files |= metadata(name, version, listing=files)
            for path, text in files.items():
                write_program(self.site / path, text)

    def compiler(self):
        return cuda.compiler(self.folder / "work")


def releases(major):
    return [pin.replace("*", "1").split("==") for pin in nvidia_packages.requirements(major)]


def metadata(name, version, listing=()):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    return {
        f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{folder}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{folder}/RECORD": "".join(f"{path},,\n" for path in listing),
    }


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def wheelhouse(tmp_path, monkeypatch):
    """An empty folder, which is all that pip can download from."""
    folder = tmp_path / "wheelhouse"
    folder.mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@pytest.mark.parametrize(
    ("setting", "driver", "toolkit", "runtime"),
    [
        ("auto", None, None, None),
        ("auto", 13000, None, "nvidia-cuda-runtime==13.0.*"),
        ("auto", 14010, None, "nvidia-cuda-runtime==13.0.*"),
        ("auto", 12040, None, "nvidia-cuda-runtime-cu12==12.9.*"),
        ("auto", 12000, None, None),
        ("auto", 13000, {"release": "12.4"}, None),
        ("auto", 12020, {"release": "12.8"}, None),
        ("auto", 13000, {"release": "12.0"}, "nvidia-cuda-runtime==13.0.*"),
        ("auto", 13000, {"error": "unsupported GNU version"}, "nvidia-cuda-runtime==13.0.*"),
        ("auto", 12080, {"release": "13.0"}, "nvidia-cuda-runtime-cu12==12.9.*"),
        ("auto", None, {"release": "11.8"}, None),
        ("0", 13000, None, None),
        ("1", None, None, "nvidia-cuda-runtime==13.0.*"),
        ("1", None, {"release": "12.4"}, None),
        ("pip", None, {"release": "13.0"}, "nvidia-cuda-runtime==13.0.*"),
        ("pip", 12040, {"release": "12.4"}, "nvidia-cuda-runtime-cu12==12.9.*"),
    ],
)
def test_packages_are_requested_only_where_needed_and_suit_the_driver(
    machine, monkeypatch, setting, driver, toolkit, runtime
):
    downloads = []
    monkeypatch.setattr(fetching, "download_failure", downloads.extend)
    monkeypatch.setenv("OGL_CUDA", setting)
    if driver:
        machine.add_driver(driver)
    if toolkit:
        machine.add_toolkit(**toolkit)
    requested = cuda.build_requirements()
    if runtime is None:
        assert requested == downloads == []
    else:
        assert {runtime, "nvidia-cuda-nvcc==13.0.*"} <= set(requested)
        assert any("cu12" in pin for pin in requested) == ("cu12" in runtime)


def test_a_stub_is_no_driver_and_a_variable_stands_in_for_one(machine, monkeypatch):
    machine.add_driver(13000, status=34)
    reason = "when it was built, nvcc was not found, and there was no NVIDIA driver"
    assert machine.compiler() == cuda.Absent(reason)
    monkeypatch.setenv("OGL_CUDA_DRIVER", "12")
    assert "nvidia-cuda-nvcc-cu12" in machine.compiler().reason


@pytest.mark.parametrize("name", ["OGL_CUDA", "OGL_CUDA_DRIVER", "TORCH_CUDA_ARCH_LIST"])
def test_a_bad_setting_is_named(machine, monkeypatch, name):
    machine.add_toolkit()
    monkeypatch.setenv(name, "yes")
    with pytest.raises(SystemExit, match=f"{name} .* 'yes'"):
        machine.compiler()


def test_packages_that_cannot_be_fetched_are_requested_only_if_required(
    machine, monkeypatch, wheelhouse
):
    machine.add_driver(13000)
    assert cuda.build_requirements() == []
    reason = machine.compiler().reason
    assert "could not be fetched" in reason
    assert "nvidia-cuda-nvcc" in reason
    monkeypatch.setenv("OGL_CUDA", "1")
    assert cuda.build_requirements() == nvidia_packages.requirements(13)


def test_a_failed_fetch_is_forgotten_once_one_succeeds(machine, wheelhouse):
    machine.add_driver(13000)
    assert cuda.build_requirements() == []
    for name, version in releases(13):
        path = wheelhouse / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for member, text in metadata(name, version).items():
                wheel.writestr(member, text)
    assert cuda.build_requirements() == nvidia_packages.requirements(13)
    machine.add_packages(13)
    assert machine.compiler().architectures == ["75-real", "80-real", "100-real", "110"]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("pip install -v --no-deps -e .", []),
        ("pip install --no-index -f a --find-links=b .", ["--find-links=a", "--find-links=b"]),
        ("python -m pip wheel -i file:///mirror -w dist .", ["--index-url=file:///mirror"]),
    ],
)
def test_the_trial_download_looks_where_the_installer_does(command, options):
    no_index = ["--no-index"] * ("--no-index" in command)
    assert fetching.index_options(command.split()) == options + no_index


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda machine: None, "packages were not installed .*nvidia-cuda-nvcc==13.0"),
        (lambda machine: machine.add_packages(13, error="no gcc"), r"did not work \(no gcc\)"),
        (lambda machine: machine.patch.setenv("CXX", "false"), "compiler false did not work"),
        (lambda machine: machine.patch.setattr(cuda, "driver_version", lambda: (11, 8)), "11.8"),
    ],
)
def test_a_failure_costs_only_cuda_unless_that_is_required(machine, monkeypatch, damage, cause):
    machine.add_driver(13000)
    damage(machine)
    assert re.search(cause, machine.compiler().reason)
    for setting in ("1", "pip"):
        monkeypatch.setenv("OGL_CUDA", setting)
        with pytest.raises(SystemExit, match=f"OGL_CUDA={setting}, but .*{cause}"):
            machine.compiler()


def test_packages_are_found_though_pip_offers_the_checkout_for_every_name(machine, monkeypatch):
    for path, text in metadata("ogl_ext", "0.1.0").items():
        write_program(machine.folder / "checkout" / path, text)
    own = Distribution.at(machine.folder / "checkout" / "ogl_ext-0.1.0.dist-info")
    finder = SimpleNamespace(find_spec=lambda *_: None, find_distributions=lambda _: [own])
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    machine.add_driver(13000)
    machine.add_packages(13)
    assert Path(machine.compiler().path).is_file()


def test_for_a_cuda_12_driver_only_the_front_end_is_from_cuda_13(machine, tmp_path):
    machine.add_driver(12040)
    machine.add_packages(12)
    nvcc = machine.compiler()
    assert nvcc.architectures == ["75-real", "80-real", "100"]
    toolkit = Path(nvcc.path).parents[1]
    assert (toolkit / "lib64" / "libcudart_static.a").read_text() == "12"

    ptx = tmp_path / "a kernel.ptx"
    ptx.write_text(".version 9.0\n.target sm_90\n")
    assert b"/cuda_nvcc/bin/ptxas" in subprocess.check_output([toolkit / "bin" / "ptxas", ptx])
    assert ptx.read_text() == ".version 8.8\n.target sm_90\n"
    assert b"-compress=false" in subprocess.check_output([toolkit / "bin" / "fatbinary"])
    header = "include/crt/host_runtime.h"
    assert "(fun, ...)" in (toolkit / header).read_text()
    assert "(fun)" in (machine.site / "nvidia" / "cuda_nvcc" / header).read_text()


def test_architectures_follow_torchs_list_or_else_nvcc(machine, monkeypatch):
    assert architectures.listed_architectures("6.1;Ampere") == ["80-real", "86-real"]
    machine.add_toolkit()
    assert machine.compiler().architectures == ["75-real", "80-real", "100-real", "110"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6 9.0+PTX")
    assert machine.compiler().architectures == ["86-real", "90"]


def test_a_reason_that_quotes_a_tool_still_fits_in_a_c_string():
    options = runpy.run_path(str(ROOT / "setup.py"))["cuda_options"]
    assert options(cuda.Absent('gcc: "a\\b";$c #d')) == ["-DOGL_CUDA_ABSENT=gcc:  a b   c  d"]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    copy = tmp_path / "checkout"
    for name in ("build_support", "csrc", "ogl_ext"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("CMakeLists.txt", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def call_backend(checkout, code, **variables):
    command = [sys.executable, "-c", f"from build_support.backend import *; {code}"]
    environment = os.environ | variables
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def test_the_sdist_holds_the_back_end_and_its_hooks_ask_for_the_packages(checkout):
    hooks = "get_requires_for_build_wheel, get_requires_for_build_editable"
    code = f"build_sdist('dist'); print([hook() for hook in ({hooks})])"
    run = call_backend(checkout, code, OGL_CUDA="pip", CXX="true")
    assert run.stdout.splitlines()[-1].count("nvidia-cuda-nvcc==") == 2, run.stderr
    with tarfile.open(next((checkout / "dist").iterdir())) as sdist:
        assert any(name.endswith("build_support/backend.py") for name in sdist.getnames())


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_without_a_compiler_the_install_succeeds_and_warns_once(checkout, monkeypatch, hook):
    run = call_backend(checkout, f"{hook}('dist')", CXX="/no/such/g++")
    assert run.returncode == 0, run.stderr
    site = checkout.with_name("site")
    shutil.unpack_archive(next((checkout / "dist").iterdir()), site, "zip")
    assert not list(site.rglob("*.so"))

    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(loader, "_CHECKOUT", checkout)
    monkeypatch.setitem(sys.modules, "_ogl_native", None)
    monkeypatch.setattr(loader, "load", loader.load.__wrapped__)
    monkeypatch.setattr(backend, "native_problem", backend.native_problem.__wrapped__)
    monkeypatch.setattr(backend, "_warned", set())
    with pytest.warns(RuntimeWarning, match=r"not built.*/no/such/g\+\+ did not work") as caught:
        chosen = [backend.resolve_backend("auto", "cpu") for _ in range(2)]
    assert chosen == ["torch", "torch"]
    assert len(caught) == 1


def test_an_error_in_our_source_fails_the_build(checkout, tmp_path):
    cmake = '#!/bin/sh\n[ "$1" != --build ] && mkdir -p "$4" || { echo our error >&2; exit 1; }\n'
    write_program(tmp_path / "bin" / "cmake", cmake)
    (checkout / "pybind11.py").write_text("get_cmake_dir = str\n")
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    run = call_backend(checkout, "build_wheel('dist')", OGL_CUDA="0", PATH=path)
    assert run.returncode != 0
    assert "our error" in run.stderr
