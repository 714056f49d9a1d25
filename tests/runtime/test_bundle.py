import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbn_runtime import bundle as bundle_module
from fbn_runtime.bundle import Bundle
from fbn_runtime.errors import FbnError


@pytest.fixture(scope="module")
def saved(bundle, tmp_path_factory):
    bundle.save(path := tmp_path_factory.mktemp("bundle") / "model.fbn")
    return path


def rewritten(saved, members=(), **manifest):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path := saved.with_name("other.fbn"), "w") as new:
        contents = {name: old.read(name) for name in old.namelist()} | dict(members)
        contents["manifest.json"] = json.dumps(json.loads(contents["manifest.json"]) | manifest)
        for name, content in contents.items():
            new.writestr(name, content, zipfile.ZIP_DEFLATED)
    return path


def test_a_bundle_survives_saving(saved, tmp_path):
    Bundle.load(saved).save(tmp_path / "again.fbn")
    assert (tmp_path / "again.fbn").read_bytes() == saved.read_bytes()


def test_a_newer_format_is_refused(saved):
    with pytest.raises(FbnError, match=r"format 2.*Upgrade"):
        Bundle.load(rewritten(saved, format=2))


@pytest.mark.parametrize("name", ["../up", "/etc/x", "a\\..\\..\\up", "C:/x"])
def test_a_member_outside_the_folder_is_refused(saved, name):
    with pytest.raises(FbnError, match="outside its folder"):
        Bundle.load(rewritten(saved, {name: b""}))


def test_a_bundle_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(bundle_module, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(FbnError, match="limit of"):
        Bundle.load(rewritten(saved, {"zeros": bytes(2**20)}))


def test_wrong_answers_fail_the_probes(bundle):
    assert bundle.check(lambda _: bundle.probe_embeddings, "fp32") == 0
    for wrong in (bundle.probe_embeddings + 0.01, bundle.probe_embeddings * np.nan):
        with pytest.raises(FbnError, match="probes"):
            bundle.check(lambda _, wrong=wrong: wrong, "fp32")


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_damage_is_refused_or_harmless(saved, place, flip, cut):
    whole = saved.read_bytes()
    at = int(place * len(whole))
    path = saved.with_name("damaged.fbn")
    path.write_bytes(whole[:at] if cut else whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
    try:
        Bundle.load(path).save(path)
    except FbnError as error:
        assert "damaged.fbn" in str(error)
    else:
        assert path.read_bytes() == whole


@given(
    st.sampled_from(["format", "precision", "preprocessing", "base_classes"]),
    st.sampled_from([None, 7.5, "x", ["x"], {"size": 3}, {"size": -1}, [1, 2, 3, 4, 5, 6]]),
)
def test_a_malformed_manifest_is_refused(saved, key, value):
    with pytest.raises(FbnError):
        Bundle.load(rewritten(saved, **{key: value}))
