"""When setup.py builds the CUDA plug-in. make is replaced: the real build takes minutes."""

import runpy
from pathlib import Path

import pytest

setuptools = pytest.importorskip("setuptools", minversion="70.1")

PRODUCTS = {"lib/libkvpager.so", "bin/kvpager", "bin/kvpagerd"}
ALWAYS, PLUGIN = {*PRODUCTS, "include/kvpager.h"}, "lib/libkvpager-cuda.so"


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    build_library = runpy.run_path(Path(__file__).parents[2] / "setup.py")["build_library"]

    def run(switch, has_driver, has_nvcc):
        """The targets that were made, and the files that the package got."""
        targets = []

        def make(target, folder):
            targets.append(target)
            if target == "cuda" and not has_nvcc:
                return False
            for product in [PLUGIN] if target == "cuda" else PRODUCTS:
                Path(folder, product).parent.mkdir(exist_ok=True)
                Path(folder, product).touch()
            return True

        monkeypatch.setenv("KVPAGER_BUILD_CUDA", switch)
        build_library.__globals__.update(make=make, has_nvidia_driver=lambda: has_driver)
        monkeypatch.delenv("KVPAGER_BUILD_DIR", raising=False)
        (tmp_path / "lib").mkdir()
        (tmp_path / PLUGIN).write_text("left by an earlier build")
        build_library(tmp_path)
        return targets, {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")}

    return run


@pytest.mark.parametrize(
    ("switch", "has_driver", "has_nvcc", "targets", "files"),
    [
        ("", False, True, ["all"], ALWAYS),
        ("0", True, True, ["all"], ALWAYS),
        ("", True, False, ["all", "cuda"], ALWAYS),
        ("", True, True, ["all", "cuda"], {*ALWAYS, PLUGIN}),
        ("1", False, True, ["all", "cuda"], {*ALWAYS, PLUGIN}),
    ],
)
def test_the_rule(build, switch, has_driver, has_nvcc, targets, files):
    assert build(switch, has_driver, has_nvcc) == (targets, files)


@pytest.mark.parametrize(("switch", "cause"), [("1", "did not build"), ("yes", "0 or 1")])
def test_a_wish_that_cannot_be_met_fails_the_install(build, switch, cause):
    with pytest.raises(Exception, match=cause):
        build(switch, has_driver=True, has_nvcc=False)
