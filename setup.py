"""Builds libkvpager, both programs and perhaps the CUDA plug-in, and puts them in the package."""

import ctypes
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, OptionError

ROOT = Path(__file__).resolve().parent
CUDA_SWITCH = "KVPAGER_BUILD_CUDA"
# A folder of make's to build in, which spares compiling what is there already.
BUILD_FOLDER = "KVPAGER_BUILD_DIR"
# The package is laid out like that folder, so the programs find the plug-in.
PRODUCTS = ("lib/libkvpager.so", "bin/kvpager", "bin/kvpagerd")
PLUGIN = "lib/libkvpager-cuda.so"
HEADER_PACKAGES = {
    "stdio.h": "libc6-dev",
    "liburing.h": "liburing-dev",
    "xxhash.h": "libxxhash-dev",
    "sodium.h": "libsodium-dev",
    "jansson.h": "libjansson-dev",
    "event2/event.h": "libevent-dev",
    "hiredis/hiredis.h": "libhiredis-dev",
    "ini.h": "libinih-dev",
}


def header_version() -> str:
    header = (ROOT / "pager" / "kvpager.h").read_text(encoding="utf-8")
    return re.findall(r'#define KVP_VERSION "(.+)"', header)[0]


def missing_packages() -> list[str]:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    missing = [] if shutil.which("make") else ["make"]
    if not shutil.which(compiler[0]):
        return [*missing, "gcc", *HEADER_PACKAGES.values()]
    flags = shlex.split(f"{os.environ.get('CPPFLAGS', '')} {os.environ.get('CFLAGS', '')}")
    for header, package in HEADER_PACKAGES.items():
        source = f"#include <{header}>\n".encode()
        command = [*compiler, *flags, "-E", "-x", "c", "-"]
        if subprocess.run(command, input=source, capture_output=True).returncode:
            missing.append(package)
    return missing


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def make(target: str, build: str) -> bool:
    # An enclosing make would hand down its variables and a jobserver that pip has closed.
    inherited = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "SANITIZE")
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["make", f"-j{len(os.sched_getaffinity(0))}", target, f"BUILD={build}"]
    return not subprocess.run(command, cwd=ROOT, env=env).returncode


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # A program that is running, or a library that is loaded, must not be written to.
    target.unlink(missing_ok=True)
    shutil.copy(source, target)


def build_plugin(package: Path, build: str, switch: str) -> None:
    """Unasked, only where it could run. The driver tells that: pip hides torch from a build."""
    (package / PLUGIN).unlink(missing_ok=True)
    if switch == "0" or not (switch or has_nvidia_driver()):
        return
    if make("cuda", build):
        copy(ROOT / build / PLUGIN, package / PLUGIN)
    elif switch:
        raise CompileError(f"{CUDA_SWITCH}=1, but the CUDA plug-in did not build; see above")
    else:
        logging.warning("kvpager's CUDA plug-in did not build, so this install is for the CPU only")


def build_library(package: Path) -> None:
    if (switch := os.environ.get(CUDA_SWITCH, "")) not in ("", "0", "1"):
        raise OptionError(f"{CUDA_SWITCH} must be 0 or 1, not {switch!r}")
    if missing := missing_packages():
        raise CompileError(
            "kvpager cannot build its C library because system packages are missing. "
            f"On Debian or Ubuntu, run: sudo apt-get install {' '.join(missing)}"
        )
    with tempfile.TemporaryDirectory() as scratch:
        build = os.environ.get(BUILD_FOLDER) or scratch
        if not make("all", build):
            raise CompileError("kvpager's C library did not build; the compiler's output is above")
        for product in PRODUCTS:
            copy(ROOT / build / product, package / product)
        copy(ROOT / "pager" / "kvpager.h", package / "include" / "kvpager.h")
        build_plugin(package, build, switch)


class BuildWithLibrary(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "kvpager")
        # Modules left by an earlier build would end up in the wheel.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        build_library(ROOT / "engines" / "python" / "kvpager" if self.editable_mode else package)


class PlatformWheel(bdist_wheel):
    """Tied to the platform, but to no Python ABI: the library is loaded through ctypes."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    version=header_version(),
    distclass=BinaryDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": PlatformWheel},
    # build/lib belongs to the Makefile.
    options={"build": {"build_base": "build/python"}},
)
