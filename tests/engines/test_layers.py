"""scripts/check-layers"""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check-layers"
FOLDERS = "base", "blockstore", "kernels", "pager", "cli", "daemon", "tools", "engines", "examples"


@pytest.mark.parametrize(
    ("file", "included", "complaint"),
    [
        ("pager/cache/a.c", '"blockstore/store/b.h"', None),
        ("pager/cuda/a.h", '"kernels/cuda/b.h"', None),
        ("base/a.h", '"pager/b.h"', "pager/ is not below base/"),
        ("kernels/cuda/a.cu", '"blockstore/b.h"', "blockstore/ is not below kernels/"),
        ("tools/a.c", '"daemon/b.h"', "daemon/ is not below tools/"),
        ("daemon/a.c", '"tests/b.h"', "tests/ is not below daemon/"),
        ("engines/a.c", '"pager/pager.h"', "pager/ is not below engines/"),
        ("base/a.c", '"../pager/b.h"', "paths start at the root"),
        ("pager/a.c", '"pager/cuda/gpu.h"', "only a folder named cuda may"),
        ("tools/a.c", "<cuda_runtime.h>", "only a folder named cuda may"),
    ],
)
def test_only_downward_includes_pass(tmp_path, file, included, complaint):
    for folder in *FOLDERS, Path(file).parent:
        (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / file).write_text(f"#include <stdio.h>\n#include {included}\n")
    result = subprocess.run([SCRIPT, tmp_path], capture_output=True, text=True)
    expected = f"{file}:2: includes {included[1:-1]}: {complaint}\n" if complaint else ""
    assert (bool(result.returncode), result.stderr) == (bool(complaint), expected)
