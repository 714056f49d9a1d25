"""The rule for unknown: on real embeddings with the packaged reference, then through a gallery."""

import dataclasses
import re

import numpy as np
import pytest

from fbn_runtime import Recognizer
from fbn_runtime.bundle import Bundle
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import calibrate, calibrate_on_shots
from fbn_runtime.head.looks import Space
from fbn_runtime.head.prototypes import Prototype, Table
from fbn_runtime.head.reference import READY, Reference, packaged_reference
from fbn_runtime.head.whitening import compress, unit
from tests.bundles import photo, photos
from tests.runtime import fish_embeddings

OBJECTS = fish_embeddings.load_objects()
FAST = packaged_reference(READY["fast"], 224, 960)


def head_of(classes, reference=FAST, negatives=()):
    space = Space(reference)
    looks = [space.split(shots) for shots in classes]
    calibration = calibrate_on_shots([look for each in looks for look in each], 960)
    head = Head(calibration, space, is_from_shots=True)
    for number, each in enumerate(looks):
        head.put(str(number), [space.look(look, calibration.whitening) for look in each])
    head.put_negatives([space.look(vectors[None], calibration.whitening) for vectors in negatives])
    return head


def shares(classes, shots, teach, keep=0.9):
    """Of known objects and of strangers that get a label, and of strangers that are 90% sure, over all rotations."""
    figures = []
    for kinds in (np.roll(OBJECTS, first, axis=0) for first in range(0, len(OBJECTS), min(classes, 2))):
        head = teach(kinds[:classes, :shots], kinds[classes:, :5])
        known, strangers = (head.decide(part[:, 5:, 0].reshape(-1, 960), keep) for part in np.split(kinds, [classes]))
        labelled = [np.mean([each.label is not None for each in part]) for part in (known, strangers)]
        figures.append([*labelled, np.mean([each.confidence > 0.9 for each in strangers])])
    return np.mean(figures, 0)


@pytest.mark.parametrize(("classes", "shots", "least_kept"), [(1, 1, 0.8), (5, 1, 0.7), (5, 5, 0.85)])
def test_known_objects_are_kept_and_strangers_are_not(classes, shots, least_kept):
    kept, admitted, sure = shares(classes, shots, lambda classes, _: head_of(classes))
    assert kept > least_kept and admitted < 0.08 and sure < 0.01


@pytest.mark.parametrize(("classes", "shots", "least_kept"), [(1, 1, 0.3), (5, 5, 0.5)])
def test_without_a_reference_the_answer_leans_to_unknown(classes, shots, least_kept):
    kept, admitted, _ = shares(classes, shots, lambda classes, _: head_of(classes, None))
    assert kept > least_kept and admitted < 0.1


@pytest.mark.parametrize("reference", [FAST, None], ids=["reference", "none"])
def test_an_odd_shot_does_not_open_its_class(reference):
    def with_odd(classes, others):
        return head_of([np.concatenate([classes[0], others[:1, 0]]), *classes[1:]], reference)

    kept, admitted, _ = shares(2, 5, lambda classes, _: head_of(classes, reference))
    kept_after, admitted_after, _ = shares(2, 5, with_odd)
    assert kept_after > kept - 0.05 and admitted_after < admitted + 0.12  # the odd shot's own kind is a tenth of them


def test_two_like_classes_of_one_shot_leave_an_unlike_third_alone():
    def kept(classes):
        return [each.label == "0" for each in head_of(classes).decide(OBJECTS[0, 1:, 0])]

    alone, beside_twins = (
        kept([OBJECTS[0, :1]]),
        kept([OBJECTS[0, :1], OBJECTS[1, :1], OBJECTS[1, 1:2], OBJECTS[1, :1]]),
    )
    assert sum(beside_twins) >= sum(alone) - 2 > 4


def test_a_burst_is_one_shot_for_a_network_of_one_view():
    burst = unit(OBJECTS[0, :1, :1] + np.random.default_rng(0).normal(0, 0.002, (5, 1, 960))).astype(np.float32)
    head = head_of([burst])
    assert head.looks["0"][0].shots == 1
    assert sum(each.label == "0" for each in head.decide(OBJECTS[0, 1:, 0])) > 4


def test_a_rare_second_look_is_recognised():
    head = head_of([np.concatenate([OBJECTS[0], OBJECTS[1, :2]]), OBJECTS[2, :5]])
    assert [look.prototype.photos for look in head.looks["0"]][-1] == 2
    detections = head.decide(OBJECTS[1, 2:, 0])
    assert [each.label for each in detections].count("0") >= 6
    assert sorted(candidate.label for candidate in detections[0].top) == ["0", "1"]


@pytest.mark.parametrize("classes", [1, 5])
def test_not_this_photos_stop_most_strangers_that_were_left(classes):
    """At a loose threshold, which leaves enough of them to count."""

    def with_negatives(classes, others):
        return head_of(classes, FAST, others.reshape(-1, 2, 960))

    kept, admitted, _ = shares(classes, 5, lambda classes, _: head_of(classes), keep=0.99)
    kept_after, admitted_after, _ = shares(classes, 5, with_negatives, keep=0.99)
    assert admitted > 0.1 and admitted_after < admitted / 2 and kept_after > kept - 0.06


def test_the_means_of_base_classes_are_recovered_from_their_whitened_form():
    calibration = calibrate(list(OBJECTS), 960)
    means = np.stack([Prototype.of(calibration.whitening(vectors)).mean for vectors in OBJECTS])
    base = BaseStatistics(tuple("abcdefghijkl"), means, np.full(12, 10), calibration)
    true = np.stack([compress(vectors, calibration.whitening.power).mean(0) for vectors in OBJECTS])
    assert (FAST.place(base.unwhitened()[0]) * FAST.place(true)).sum(1).min() > 0.98


@pytest.mark.parametrize(("name", "width"), [("fast", 960), ("accurate", 1536)])
def test_a_ready_model_is_known_by_either_timm_name_at_its_own_size(name, width):
    assert all(packaged_reference(source, 224, width) for source in (READY[name], READY[name].partition(".")[0]))
    assert not packaged_reference(READY[name], 160, width) and not packaged_reference(f"{READY[name]}x", 224, width)


def test_a_table_with_several_rows_for_a_class_ranks_as_a_fresh_one_after_any_changes():
    random, table, classes = np.random.default_rng(0), Table(0.1, 8), {}
    queries = unit(random.normal(size=(4, 8))).astype(np.float32)
    for name, rows in zip(random.integers(9, size=200).astype(str), random.integers(4, size=200), strict=True):
        classes[name] = [Prototype(mean, 3) for mean in random.normal(size=(rows, 8)).astype(np.float32)]
        table.put(name, *classes[name]) if rows else table.drop(name)
        best = {name: max(queries[0] @ each.row(0.1) for each in rows) for name, rows in classes.items() if rows}
        assert [table.names[row] for row in table.rank(queries).indices[0]] == sorted(best, key=best.get)[:-6:-1]


@pytest.fixture(scope="module", params=["bundle", "bare_bundle"])
def informed(request, tmp_path_factory):
    """With a reference, through a file."""
    bundle, path = request.getfixturevalue(request.param), tmp_path_factory.mktemp("informed") / "model.fbn"
    others = Recognizer(bundle, path.with_name("none.db"), "cpu").embed([photo(f"thing {n}", 0) for n in range(200)])
    dataclasses.replace(bundle, strangers=Reference.fit(others)).save(path)
    return Bundle.load(path)


QUERIES = [photo(kind, 50) for kind in ("pike", "perch", "tench", "cod", "boot")]


def test_answers_depend_only_on_what_the_gallery_holds(informed, tmp_path):
    one, other = (Recognizer(informed, tmp_path / name, "cpu") for name in ("one.db", "other.db"))
    changes = [
        ("pike", photos("pike", 4)),
        ("pike", photos("tench", 2)),
        (NOT_THIS, photos("boot", 2)),
        ("perch", photos("perch", 1)),
    ]
    for name, shots in changes:
        one.enroll(name, shots)
    before = one.predict(QUERIES)
    for name, shots in [("eel 2", photos("eel", 3)), *reversed(changes)]:
        other.enroll(name, shots[::-1])
    other.gallery.remove("eel 2")
    assert other.predict(QUERIES) == before == Recognizer(informed, tmp_path / "one.db", "cpu").predict(QUERIES)


def test_a_not_this_photo_takes_a_label_away_until_it_is_undone(informed, gallery):
    fbn, twin = Recognizer(informed, gallery, "cpu"), [np.minimum(each, 240) + 4 for each in photos("pike", 3, 20)]
    fbn.enroll("pike", photos("pike", 12))
    before = fbn.predict(twin)
    assert "pike" in [each.label for each in before]
    fbn.enroll(NOT_THIS, twin)
    assert all(each.label is None and each.confidence <= 0.5 for each in fbn.predict(twin))
    fbn.gallery.undo()
    assert fbn.predict(twin) == before


def test_removed_base_classes_do_not_loosen_the_stranger_test(informed, gallery):
    fbn = Recognizer(informed, gallery, "cpu")
    for name in informed.base_classes:
        fbn.gallery.remove(name)
    fbn.enroll("pike", photos("pike", 1))
    one = fbn.expectation().strangers
    fbn.enroll_classes({kind: photos(kind, 1) for kind in ("perch", "tench")})
    assert fbn.expectation().strangers > one


def test_a_model_without_a_reference_says_so_and_keeps_less(bundle, informed, tmp_path):
    plain, fbn = (Recognizer(each, tmp_path / f"{id(each)}.db", "cpu") for each in (bundle, informed))
    assert "--strangers" in plain.enroll("pike", photos("pike", 5)).notices[0]
    assert not any("how unrelated photos score" in each for each in fbn.enroll("pike", photos("pike", 5)).notices)
    assert (plain.keep, fbn.keep) == (0.8, 0.9)
    assert "cannot say" in str(plain.expectation()) and re.search(r" [5-7]% of unrelated", str(fbn.expectation()))
