"""`make install`, and C programs built against what it leaves."""

import json
import re
import shlex

import pytest
from installs import BUILD, HEADER, ROOT, VERSION, check_paging, daemon, run

PUBLIC = set(re.findall(r"^KVP_API [^(]*?(kvp_\w+)\(", HEADER, re.MULTILINE))


def make(target, *settings):
    run("make", target, f"BUILD={BUILD}", *settings, cwd=ROOT)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Staged and then moved into place, as a distribution's package is."""
    top = tmp_path_factory.mktemp("install")
    prefix, stage = top / "my software", top / "stage"
    make("install", f"PREFIX={prefix}", f"DESTDIR={stage}")
    assert not prefix.exists()
    return (stage / prefix.relative_to("/")).rename(prefix)


def pkg_config(prefix, *flags):
    return shlex.split(
        run("pkg-config", *flags, "kvpager", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    )


def symbols(*arguments):
    lines = [line.split() for line in run("nm", "--defined-only", *arguments).splitlines()]
    return {words[2] for words in lines if len(words) == 3 and words[1] != "A"}


def test_the_layout_and_its_removal(tmp_path):
    settings = ("PREFIX=/usr", "LIBDIR=/usr/lib64", f"DESTDIR={tmp_path}")
    make("install", *settings)
    assert files_in(tmp_path / "usr") - {"lib64/libkvpager-cuda.so"} == {
        "bin/kvpager",
        "bin/kvpagerd",
        "include/kvpager.h",
        "lib/systemd/system/kvpagerd.service",
        "lib64/libkvpager.a",
        "lib64/libkvpager.so",
        "lib64/libkvpager.so.0",
        f"lib64/libkvpager.so.{VERSION}",
        "lib64/pkgconfig/kvpager.pc",
        "share/doc/kvpager/LICENSE",
        "share/doc/kvpager/blocks.c",
        "share/doc/kvpager/kubernetes.yaml",
        "share/doc/kvpager/kvpagerd.ini",
        "share/doc/kvpager/sequence.c",
        *(f"share/kvpager/llama/{path.name}" for path in ROOT.glob("engines/llama/*.[ch]")),
        "share/man/man1/kvpager.1",
        "share/man/man3/libkvpager.3",
        "share/man/man8/kvpagerd.8",
    }
    assert "libdir=${prefix}/lib64\n" in (tmp_path / "usr/lib64/pkgconfig/kvpager.pc").read_text()
    unit = (tmp_path / "usr/lib/systemd/system/kvpagerd.service").read_text()
    assert 'ExecStart="/usr/bin/kvpagerd" --config' in unit
    make("uninstall", *settings)
    assert not files_in(tmp_path)


def test_the_shared_library_exports_the_header_and_no_more(prefix):
    assert len(PUBLIC) > 40
    assert symbols("-D", prefix / "lib/libkvpager.so") == {f"{x}@@KVPAGER_0.1" for x in PUBLIC}
    assert pkg_config(prefix, "--modversion") == [VERSION]


def test_the_static_library_keeps_to_its_prefix(prefix):
    names = symbols("-g", prefix / "lib/libkvpager.a")
    assert names > PUBLIC
    assert [name for name in names if not name.startswith("kvp_")] == []


@pytest.mark.parametrize("compiler", ["cc -x c -std=c99", "c++ -x c++ -std=c++11"])
def test_the_header_stands_alone(prefix, compiler):
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only"]
    run(*compiler.split(), *strict, prefix / "include/kvpager.h")


@pytest.mark.parametrize("is_static", [False, True])
def test_the_example_reuses_its_prompt_in_a_second_run(prefix, tmp_path, is_static):
    flags = pkg_config(prefix, "--cflags", "--libs", *["--static"] * is_static)
    source = prefix / "share/doc/kvpager/sequence.c"
    run("cc", "-Wall", "-Werror", source, *flags, *["-static"] * is_static, cwd=tmp_path)
    assert ("[libkvpager.so.0]" in run("readelf", "-d", tmp_path / "a.out")) != is_static
    first, second = (
        run("./a.out", cwd=tmp_path, LD_LIBRARY_PATH=prefix / "lib").splitlines() for _ in range(2)
    )
    assert first[0] == "reused 0 of 1000 tokens"
    assert second[0] == "reused 992 of 1000 tokens"
    assert first[1] == second[1]
    assert 0 < float(first[1].split()[1]) < 1


def test_the_example_of_blocks_finds_them_in_a_second_run(prefix, tmp_path):
    source = prefix / "share/doc/kvpager/blocks.c"
    run("cc", "-Wall", "-Werror", source, *pkg_config(prefix, "--cflags", "--libs"), cwd=tmp_path)
    lines = [run("./a.out", cwd=tmp_path, LD_LIBRARY_PATH=prefix / "lib") for _ in range(2)]
    assert lines == ["0 of 4 blocks were cached\n", "4 of 4 blocks were cached\n"]


def test_the_programs_do_their_jobs(prefix, tmp_path):
    check_paging(prefix / "bin", tmp_path)
    with daemon(prefix / "bin") as socket:
        report = json.loads(run(prefix / "bin/kvpager", "stat", "--daemon", socket, "--json"))
    assert report["version"] == VERSION


def test_the_man_pages_are_sound_and_complete(prefix):
    pages = prefix / "share/man"
    run("mandoc", "-Tlint", "-Wwarning", *pages.glob("*/*"))
    library = (pages / "man3/libkvpager.3").read_text()
    assert set(re.findall(r"^\.Fn (kvp_\w+)", library, re.MULTILINE)) == PUBLIC

    page = (pages / "man1/kvpager.1").read_text()
    program = prefix / "bin/kvpager"
    commands = re.findall(r"^  (\w+)  ", run(program, "--help"), re.MULTILINE)
    assert re.findall(r"^\.It Cm (\w+)", page, re.MULTILINE) == commands
    helps = "".join(run(program, command, "--help") for command in commands)
    helps += run(program, "load", "--needles", "--help")
    flags = set(re.findall(r"Fl -([\w-]+)", page)) - {"help", "version"}
    assert len(flags) > 10
    assert [flag for flag in flags if f"  --{flag} " not in helps] == []
