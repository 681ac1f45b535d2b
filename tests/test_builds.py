import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.builds import FAMILIES
from tests.support import needs_triton


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests build for the real GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_compiles_for_hopper(family):
    # Its own process: Triton chooses between interpreter and compiler when it is imported.
    command = [sys.executable, "-m", "tests.builds", family, "--jobs", "1"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
