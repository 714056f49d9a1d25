import numpy as np
import pytest

from fbn_runtime.backends import cpu_cache, open_backend
from fbn_runtime.bundle import Bundle


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FBN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu_cache, "LEAST_BYTES", 0)
    return tmp_path / "cache" / "onnxruntime"


def embeddings(bundle):
    return open_backend("cpu", bundle).embed(bundle.probe_pixels)


def test_second_start_uses_the_cache_and_gives_the_same_bits(cache, bundle_file):
    bundle = Bundle.load(bundle_file)
    first = embeddings(bundle)
    (weights,) = cache.glob("*/weights")
    written = weights.stat().st_mtime_ns
    assert np.array_equal(embeddings(bundle), first)
    assert weights.stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ["weights", "graph.onnx"])
@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[::-1]], ids=["cut", "scrambled"])
def test_damaged_cache_is_made_again(cache, bundle_file, name, damage):
    bundle = Bundle.load(bundle_file)
    first = embeddings(bundle)
    (path,) = cache.glob(f"*/{name}")
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    assert np.array_equal(embeddings(bundle), first)
    assert path.read_bytes() != damaged


def test_cache_that_cannot_be_written_is_done_without(cache, bundle_file):
    cache.parent.touch()
    bundle = Bundle.load(bundle_file)
    np.testing.assert_allclose(embeddings(bundle), bundle.probe_embeddings, atol=1e-5)


def test_only_the_newest_models_are_kept(cache, bundle_file):
    for index in range(5):
        (cache / str(index)).mkdir(parents=True)
    embeddings(Bundle.load(bundle_file))
    assert len(list(cache.iterdir())) == cpu_cache.KEPT and len(list(cache.glob("*/weights"))) == 1
