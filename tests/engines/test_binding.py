"""The ctypes declarations say what kvpager.h says."""

import ctypes
import re
import subprocess
from pathlib import Path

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
}


def test_layouts_and_constants_match_the_header():
    facts = {
        f"KVP_{name}": value
        for name, value in vars(_abi).items()
        if re.fullmatch(r"[A-Z]\w+", name) and isinstance(value, int)
    }
    for tag, struct in STRUCTS.items():
        facts[f"sizeof(struct {tag})"] = ctypes.sizeof(struct)
        for name, _ in struct._fields_:
            facts[f"offsetof(struct {tag}, {name})"] = getattr(struct, name).offset
            facts[f"sizeof(((struct {tag} *)0)->{name})"] = getattr(struct, name).size
    source = "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in facts.items())
    command = ["cc", "-fsyntax-only", "-include", HEADER, "-x", "c", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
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
