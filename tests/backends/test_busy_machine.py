"""How long PyTorch's threads spin while they wait, as OpenMP itself reports it."""

import os
import re
import subprocess
import sys

import pytest


def spin_count(module, **variables):
    names = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
    others = {name: value for name, value in os.environ.items() if name not in names}
    result = subprocess.run(
        [sys.executable, "-c", f"import {module}, torch"],
        env=others | variables | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
        check=True,
    )
    return int(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="only there does PyTorch use GNU's OpenMP")
@pytest.mark.parametrize(
    "module, variables, wanted",
    [
        ("utils.cli", {}, 3000),
        ("finetune.train", {"GOMP_SPINCOUNT": "77"}, 77),
        ("finetune", {"OMP_WAIT_POLICY": "passive"}, 0),
        pytest.param("finetune.train", {}, 3000, marks=pytest.mark.slow),
        pytest.param("finetune.api", {}, 3000, marks=pytest.mark.slow),
    ],
)
@pytest.mark.quick_every(3)
def test_threads_spin_briefly_unless_the_user_says_otherwise(module, variables, wanted):
    assert spin_count(module, **variables) == wanted
