import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbn_export.bundling import make_bundle
from fbn_runtime.errors import FbnError
from fbn_runtime.head.classifier import Head
from fbn_training import tensor_file
from fbn_training.checkpoint import Checkpoint

# Trained on drawn fish. Files of this format must load for good, so it is never made again.
FORMAT_1 = Path(__file__).parent / "format1.safetensors"
CONTENT = FORMAT_1.read_bytes()


def test_a_checkpoint_of_format_1_gives_the_answers_that_it_always_gave():
    checkpoint = Checkpoint.load(FORMAT_1)
    embeddings = checkpoint.embedder.embed(checkpoint.sample)
    expected = json.loads(FORMAT_1.with_suffix(".json").read_text())
    np.testing.assert_allclose(embeddings[0], expected, atol=1e-4)
    head = Head.from_base(checkpoint.base)
    firsts = [head.names.index(decision.top[0].label) for decision in head.decide(embeddings)]
    assert firsts == checkpoint.sample_labels.tolist()


def test_saving_and_loading_changes_nothing(tmp_path):
    before = Checkpoint.load(FORMAT_1)
    before.save(tmp_path / "copy")
    after = Checkpoint.load(tmp_path / "copy")
    assert (after.architecture, after.run, after.base.names) == (before.architecture, before.run, before.base.names)
    np.testing.assert_equal(after.base.arrays(), before.base.arrays())
    np.testing.assert_array_equal(after.embedder.embed(after.sample), before.embedder.embed(before.sample))


def test_a_loaded_checkpoint_does_not_depend_on_its_file(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(CONTENT)
    checkpoint = Checkpoint.load(path)
    path.write_bytes(bytes(len(CONTENT)))  # in place, as `cp` does
    np.testing.assert_array_equal(checkpoint.sample, Checkpoint.load(FORMAT_1).sample)


def test_a_missing_checkpoint_is_refused(tmp_path):
    with pytest.raises(FbnError, match=r"There is no checkpoint at .*fbn-train"):
        Checkpoint.load(tmp_path / "model.safetensors")


def test_a_classifier_is_refused_where_a_detector_is_needed():
    with pytest.raises(FbnError, match="needs a detector"):
        assert Checkpoint.load(FORMAT_1).detector


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "FORMAT", tensor_file.FORMAT + 1)
        tensor_file.write_tensors(tmp_path / "newer", "checkpoint", {}, {})
    with pytest.raises(FbnError, match="Upgrade fbn"):
        Checkpoint.load(tmp_path / "newer")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file], ids=["pickle", "other-safetensors"])
def test_another_programs_weights_are_refused(tmp_path, save):
    save({"weight": torch.zeros(3)}, tmp_path / "weights")
    with pytest.raises(FbnError, match=r"is no checkpoint|not a checkpoint"):
        Checkpoint.load(tmp_path / "weights")


@given(place=st.integers(0, len(CONTENT) - 1), cut=st.booleans())
def test_a_cut_or_a_flipped_bit_is_noticed(tmp_path_factory, place, cut):
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    rest = b"" if cut else bytes([CONTENT[place] ^ 4]) + CONTENT[place + 1 :]
    path.write_bytes(CONTENT[:place] + rest)
    with pytest.raises(FbnError):
        Checkpoint.load(path)


def test_a_compact_checkpoint_holds_no_photo_and_still_exports(tmp_path):
    before = Checkpoint.load(FORMAT_1)
    before.save(tmp_path / "compact", compact=True)
    after = Checkpoint.load(tmp_path / "compact")
    assert not len(after.sample) and (tmp_path / "compact").stat().st_size < len(CONTENT) - before.sample.nbytes
    np.testing.assert_allclose(after.embedder.embed(before.sample), before.embedder.embed(before.sample), atol=5e-3)
    assert make_bundle(str(tmp_path / "compact")).bundle.base_classes == before.base.names
