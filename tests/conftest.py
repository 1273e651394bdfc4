import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

SHARED = Path(__file__).resolve().parents[2] / "shared"
HAS_GPU = shutil.which("nvidia-smi") is not None and subprocess.run(["nvidia-smi"], capture_output=True).returncode == 0

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined
os.environ["CEILING_SCOUT_EAGER_BELOW"] = "0"  # tests use small inputs, and must still reach the kernels

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test touches the user's own cache or data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CEILING_SCOUT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CEILING_SCOUT_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Other people's traces and feeds, which are kept outside the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs third-party sample files in a folder named shared beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def cli():
    """Run the real command line in its own process."""

    def run(*args, env=None, timeout=600, **options):
        command = [sys.executable, "-m", "ceiling_scout", *map(str, args)]
        environment = os.environ | (env or {})
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout, **options)

    return run
