"""pip's installs, each into a new environment that has nothing else."""

import json
import re
import sys
import tarfile

import pytest
from installs import BUILD, ROOT, VERSION, check_paging, daemon, run

PUT = "space.put([b'key'], [b'value'])"
GET = "room = bytearray(5); space.get([b'key'], [room]); print(room.decode())"


def pip(*arguments, **variables):
    run(sys.executable, "-m", "pip", *arguments, **{"KVPAGER_BUILD_CUDA": 0} | variables)


def install_wheel(python, folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT, KVPAGER_BUILD_DIR=BUILD)
    (wheel,) = folder.glob(f"kvpager-{VERSION}-py3-none-linux_*.whl")
    pip("--python", python, "install", "--no-index", wheel)


def install_from_git(python, folder):
    """The working tree, committed elsewhere. Unoptimized, it compiles in a third of the time."""
    git = ["git", f"--git-dir={folder}/source.git"]
    run(*git, "init", "--bare")
    git += [f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message=The working tree", cwd=ROOT)
    pip("--python", python, "install", f"git+file://{folder}/source.git", CFLAGS="-O0")


@pytest.fixture(scope="module", params=[install_wheel, install_from_git])
def programs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pip")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    request.param(folder / "venv/bin/python", folder)
    return folder / "venv/bin"


def test_it_is_typed_licensed_and_brings_no_dependency(programs):
    (packages,) = programs.parent.glob("lib/python*/site-packages")
    record = f"kvpager-{VERSION}.dist-info"
    assert {path.name for path in packages.iterdir()} == {"kvpager", record}
    assert (packages / "kvpager/py.typed").exists()
    assert (packages / "kvpager/include/kvpager.h").exists()
    assert "Apache License" in (packages / record / "licenses/LICENSE").read_text()


def test_the_command_pages(programs, tmp_path):
    assert run(programs / "kvpager", "--version") == f"kvpager {VERSION}\n"
    check_paging(programs, tmp_path)


def test_two_processes_share_a_value_through_the_daemon(programs):
    with daemon(programs) as socket:
        start = f"import kvpager; pager = kvpager.Pager(daemon={str(socket)!r}); "
        start += "space = pager.namespace(weights='w'); "
        run(programs / "python", "-c", start + PUT)
        assert run(programs / "python", "-c", start + GET) == "value\n"
        report = json.loads(run(programs / "kvpager", "stat", "--daemon", socket, "--json"))
    assert report["version"] == VERSION


def test_the_source_archive_has_all_that_a_build_reads(tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    with tarfile.open(tmp_path / f"kvpager-{VERSION}.tar.gz") as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    built = [path for path in (ROOT / BUILD / "obj").rglob("*.d") if "/obj/tests/" not in str(path)]
    read = {name for path in built for name in re.findall(r"\S+\.[ch]\b", path.read_text())}
    read = {name for name in read if (ROOT / name).exists() and not name.startswith("/")}
    assert len(read) > 300
    assert read | {"pager/kvpager.map", *(path.name for path in ROOT.glob("*.mk"))} <= names
