"""The ctypes declarations say what kvpager.h says."""

import ctypes
import re
import subprocess
from pathlib import Path

import guest
import kvpager
from kvpager import _abi

HEADER = Path(__file__).parents[2] / "pager" / "kvpager.h"
STRUCTS = {
    "kvp_config": _abi.Config,
    "kvp_stats": _abi.Stats,
    "kvp_layer_desc": _abi.LayerDesc,
    "kvp_model_desc": _abi.ModelDesc,
    "kvp_seq_options": _abi.SeqOptions,
    "kvp_seq_stats": _abi.SeqStats,
    "kvp_kept_token": _abi.KeptToken,
    "kvp_tensor": _abi.Tensor,
    "kvp_append_item": _abi.AppendItem,
    "kvp_attend_call": _abi.AttendCall,
    "kvp_attend_item": _abi.AttendItem,
    "kvp_bytes": _abi.Bytes,
    "kvp_namespace_desc": _abi.NamespaceDesc,
    "kvp_prompt": _abi.Prompt,
    "kvp_segment": _abi.Segment,
    "kvp_block_item": _abi.BlockItem,
    "kvp_block_batch": _abi.BlockBatch,
}


def test_layouts_and_constants_match_the_header():
    facts = {
        f"KVP_{name}": value
        for name, value in vars(_abi).items()
        if re.fullmatch(r"[A-Z]\w+", name) and isinstance(value, int)
    }
    facts |= {f"sizeof(struct {tag})": ctypes.sizeof(struct) for tag, struct in STRUCTS.items()}
    assert_compiler_agrees(facts, STRUCTS, HEADER)


def test_the_tests_own_view_of_the_plugin_matches_its_headers():
    structs = {
        "kvp_plugin": guest.Plugin,
        "kvp_guest_ops": guest.GuestOps,
        "kvp_emu": guest.Controls,
        "kvp_emu_settings": guest.Settings,
    }
    facts = {"KVP_EMU_LAUNCH": guest.LAUNCH}
    facts["sizeof(struct kvp_emu_settings)"] = ctypes.sizeof(guest.Settings)
    assert_compiler_agrees(facts, structs, "pager/plugin.h", "tests/emulator/control.h")


def assert_compiler_agrees(facts, structs, *headers):
    for tag, struct in structs.items():
        for name, _ in struct._fields_:
            facts[f"offsetof(struct {tag}, {name})"] = getattr(struct, name).offset
            facts[f"sizeof(((struct {tag} *)0)->{name})"] = getattr(struct, name).size
    source = "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in facts.items())
    includes = "".join(f'#include "{header}"\n' for header in headers)
    command = ["cc", "-fsyntax-only", "-D_GNU_SOURCE", "-I", HEADER.parents[1], "-x", "c", "-"]
    result = subprocess.run(command, input=includes + source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_struct_is_compared():
    declared = {x for x in vars(_abi).values() if isinstance(x, type) and hasattr(x, "_fields_")}
    assert declared == set(STRUCTS.values())


def test_functions_take_as_many_arguments_as_the_header_gives():
    header = HEADER.read_text()
    for name, (_, *arguments) in _abi._PROTOTYPES.items():
        parameters = re.search(rf"KVP_API[^;(]*\b{name}\(([^;]*)\);", header)[1]
        assert len(arguments) == (0 if parameters == "void" else parameters.count(",") + 1), name


def test_the_library_is_this_checkouts_version():
    assert f'#define KVP_VERSION "{kvpager.__version__}"' in HEADER.read_text()
