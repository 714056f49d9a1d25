import itertools
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fbn_runtime import NOT_THIS, FbnError, Recognizer
from fbn_runtime.gallery import Gallery
from fbn_runtime.packs import import_packs, write_pack
from tests.bundles import make_bundle, photos, save_photos

QUERIES = [photo for kind in ("pike", "perch", "cod", "tench") for photo in photos(kind, 2, 50)]
# They overlap in a class and in photos, add to a base class, and put one photo in two classes.
DEVICES = [
    {"pike": photos("pike", 4), "cod": photos("cod", 2, 70)},
    {"pike": photos("pike", 4, 2), "../perch ß": photos("perch", 3)},
    {"../perch ß": photos("perch", 3, 1), "jack": photos("pike", 1)},
]


@pytest.fixture(scope="module")
def packs(tmp_path_factory, bundle):
    """The last is from a device with another model."""
    folder = tmp_path_factory.mktemp("packs")
    for number, model in enumerate([bundle, bundle, make_bundle(seed=1, base=(), width=24)]):
        with Recognizer(model, folder / f"{number}.db", "cpu") as device:
            device.enroll_classes(DEVICES[number])
            write_pack(device.gallery, folder / f"{number}.pack")
    return sorted(folder.glob("*.pack"))


def contents(recognizer):
    gallery = recognizer.gallery
    return {info: gallery.shots(info.name) for info in gallery.classes()}, recognizer.predict(QUERIES)


def test_any_order_gives_the_gallery_that_enrolling_the_photos_would(either, packs, tmp_path):
    for classes in DEVICES:
        either.enroll_classes(classes)
    for number, order in enumerate(itertools.permutations(packs)):
        with Recognizer(either.bundle, tmp_path / f"{number}.db", "cpu") as device:
            for pack in order:
                import_packs(device, [pack])
            assert contents(device) == contents(either)


def test_importing_twice_leaves_the_file_as_it_was(fbn, packs, gallery):
    import_packs(fbn, packs)
    before = gallery.read_bytes()
    assert not any(each.added for each in import_packs(fbn, packs))
    assert gallery.read_bytes() == before
    assert fbn.gallery.undo() == "import 3 packs" and not fbn.gallery.photos_by_class()


def test_a_pack_from_one_device_teaches_another(edge):
    for kind in ("pike", "perch"):
        save_photos(Path("private", kind), kind, 4)
    edge("enroll", "--images", "private")
    assert "4 shots of 1 class" in edge("pack", "--class", "pike", "--out", "a.pack").stdout
    first = Path("a.pack").read_bytes()
    assert b"private" not in first and b"perch" not in first

    make_bundle(seed=1, base=("cod", "eel"), width=24).save("other.fbn")
    there = ["--model", "other.fbn", "--gallery", "other.db"]
    assert "pike: 4 shots added" in edge("import", "a.pack", *there).stdout
    assert edge("predict", "private/pike/0.png", *there).stdout.split("\t")[1] == "pike"
    assert json.loads(edge("import", "a.pack", "--json", *there).stdout) == {
        "name": "pike",
        "added": 0,
        "duplicates": 4,
    }
    edge("pack", "--out", "a.pack", *there)
    assert Path("a.pack").read_bytes() == first


def test_shots_of_not_this_travel_in_a_pack_that_an_older_release_refuses(edge):
    edge("enroll", "--class", "pike", "--images", save_photos(Path("pike"), "pike", 2))
    edge("enroll", "--unknown", "--images", save_photos(Path("weed"), "weed", 3))
    for options, version, carried in [
        ([], 2, {None: 3, "pike": 2}),
        (["--unknown"], 2, {None: 3}),
        (["--class", "pike"], 1, {"pike": 2}),
    ]:
        edge("pack", "--out", "a.pack", *options)
        assert json.loads(zipfile.Path("a.pack", "pack.json").read_text())["format"] == version
        rows = map(json.loads, edge("import", "a.pack", "--json", "--gallery", "other.db").stdout.splitlines())
        assert {row["name"]: row["added"] + row["duplicates"] for row in rows} == carried
    assert len(Gallery("other.db").shots(NOT_THIS)) == 3


def test_no_cut_or_flipped_byte_gets_in(fbn, packs, gallery, tmp_path):
    fbn.enroll("tench", photos("tench", 2))
    whole, before, damaged = packs[2].read_bytes(), gallery.read_bytes(), tmp_path / "damaged.pack"
    with zipfile.ZipFile(packs[2]) as archive:
        starts = [member.header_offset + 30 + len(member.filename) for member in archive.infolist()]
    cuts = [whole[:end] for end in np.linspace(0, len(whole) - 1, 12, dtype=int)]
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for start in starts for at in (start, start + 45)]
    for content in cuts + flips:
        damaged.write_bytes(content)
        with pytest.raises(FbnError, match="damaged"):
            import_packs(fbn, [packs[0], damaged])  # the sound one stays out too
    assert gallery.read_bytes() == before


@pytest.mark.parametrize(
    ("manifest", "photo", "message"),
    [
        ({"format": 3}, None, "Upgrade fbn"),
        ({"classes": {"a\nb": ["0"]}}, None, "malformed"),
        ({"classes": {"a": "0"}}, None, "malformed"),
        ({"classes": {"a": ["../../0"]}}, None, "has no photos/"),
        ({"classes": []}, None, "no pack"),
        ({}, b"not a picture", "has changed"),
        ({}, bytes(2**21), "too large"),
    ],
    ids=["later-format", "bad-name", "bad-list", "missing-photo", "bad-classes", "other-photo", "huge-photo"],
)
def test_a_sound_zip_with_wrong_contents_is_refused(fbn, packs, gallery, tmp_path, manifest, photo, message):
    with zipfile.ZipFile(packs[0]) as sound, zipfile.ZipFile(tmp_path / "a.pack", "w", zipfile.ZIP_DEFLATED) as changed:
        changed.writestr("pack.json", json.dumps(json.loads(sound.read("pack.json")) | manifest))
        for name in sound.namelist()[1:]:
            changed.writestr(name, photo or sound.read(name))
    with pytest.raises(FbnError, match=message):
        import_packs(fbn, [tmp_path / "a.pack"])
    assert not gallery.exists()


def test_a_pack_of_format_1_still_imports(fbn):
    assert import_packs(fbn, [Path(__file__).parent / "fixtures/pack-1.pack"]) == [
        ("pike", 3, 0, (1, "import 'pack-1.pack'"))
    ]
    assert fbn.predict(photos("pike", 1))[0].label == "pike"


def test_pack_says_what_it_cannot_carry(edge):
    assert "no enrolled shots" in edge("pack", "--out", "a.pack", code=1).stderr
    edge("enroll", "--class", "cod", "--images", save_photos(Path("shots"), "cod", 1))
    assert "travels in the model" in edge("pack", "--class", "eel", "--out", "a.pack", code=1).stderr
    assert "Did you mean" in edge("pack", "--class", "codd", "--out", "a.pack", code=1).stderr
    assert not Path("a.pack").exists()
    for precious in ("gallery.db", "model.fbn", "shots"):
        assert "left as it is" in edge("pack", "--out", precious, code=1).stderr
    assert "no pack" in edge("import", "model.fbn", code=1).stderr
    edge("rename", "cod", "torsk")
    assert "rename it on each device" in edge("pack", "--out", "a.pack").stderr
