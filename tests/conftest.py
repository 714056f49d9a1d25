import os

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime before fbn does
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="also run the tests that need an NVIDIA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs an NVIDIA GPU: run `make test-gpu`")


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    """Keep the tests away from the user's cache, model and gallery."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FBN_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("FBN_MODEL", "FBN_GALLERY", "FBN_BACKEND"):
            patch.delenv(name, raising=False)
        yield
