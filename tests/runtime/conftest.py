import pytest
from click.testing import CliRunner

from fbn_runtime import Recognizer
from fbn_runtime.cli import main
from tests.bundles import make_bundle


@pytest.fixture(scope="session")
def bundle():
    return make_bundle()


@pytest.fixture(scope="session")
def bare_bundle():
    """With no base classes."""
    return make_bundle(base=())


@pytest.fixture
def gallery(tmp_path):
    return tmp_path / "gallery.db"


@pytest.fixture
def fbn(bundle, gallery):
    with Recognizer(bundle, gallery, "cpu") as recognizer:
        yield recognizer


@pytest.fixture(params=["bundle", "bare_bundle"])
def either(request, gallery):
    """A Recognizer with base classes, then one without."""
    with Recognizer(request.getfixturevalue(request.param), gallery, "cpu") as recognizer:
        yield recognizer


@pytest.fixture
def edge(bundle, tmp_path, monkeypatch):
    """Runs fbn-edge in a folder that holds model.fbn, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FBN_BACKEND", "cpu")
    bundle.save("model.fbn")

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
