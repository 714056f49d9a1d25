import onnxruntime
import pytest

from fbn_runtime.backends import open_backend
from fbn_runtime.errors import FbnError
from tests.bundles import make_bundle


def test_cuda_libraries_are_preloaded_before_the_session_and_off_standard_output(monkeypatch, capsys):
    """Only onnxruntime-gpu has anything to preload, so its three calls are stood in for."""
    bundle = make_bundle(base=())

    def session(*_, **__):
        raise RuntimeError(capsys.readouterr())

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("no cuDNN"), raising=False)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(FbnError, match="out='', err='no cuDNN"):
        open_backend("cuda", bundle)
