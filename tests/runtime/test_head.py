import numpy as np
import pytest

from fbn_runtime.data.views import embed_views
from fbn_runtime.evaluation.accuracy import calibration_error
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import calibrate
from fbn_runtime.head.prototypes import Prototype, Table
from fbn_runtime.head.whitening import Whitening, unit

WIDTH = 64


class World:
    """Classes that differ a little in every direction, and photos that vary much in a few."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.means = self.random.normal(0, 1, (40, WIDTH))
        self.spread = np.r_[np.full(6, 7.0), np.full(WIDTH - 6, 1.7)]

    def photos(self, kind, count):
        """(count, 1, D)."""
        return unit(self.means[kind] + self.random.normal(0, self.spread, (count, 1, WIDTH))).astype(np.float32)


@pytest.fixture(scope="module")
def trial():
    """20 base classes and 10 five-shot ones, with queries of those and of 10 unknown classes."""
    world = World()
    classes = [world.photos(kind, 60 if kind < 20 else 5) for kind in range(30)]
    head = Head(calibrate(classes[:20], WIDTH))
    for kind, photos in enumerate(classes):
        head.table.put(str(kind), Prototype.of(head.calibration.whitening(photos)))
    return classes, head, np.concatenate([world.photos(kind, 80)[:, 0] for kind in range(40)]), np.arange(3200) // 80


def test_the_head_beats_mean_prototypes_on_new_classes(trial):
    classes, head, queries, truth = trial
    new = (truth >= 20) & (truth < 30)
    plain = (queries @ unit(np.stack([photos.mean((0, 1)) for photos in classes])).T).argmax(1)
    ours = np.array([int(decision.top[0].label) for decision in head.decide(queries)])
    assert (ours == truth)[new].mean() > (plain == truth)[new].mean() + 0.25


@pytest.mark.parametrize("keep", [0.95, 0.8])
def test_the_threshold_keeps_the_share_asked_for(trial, keep):
    _, head, queries, truth = trial
    labelled = np.array([decision.label is not None for decision in head.decide(queries, keep)])
    assert labelled[truth < 30].mean() == pytest.approx(keep, abs=0.04)
    assert labelled[(truth >= 20) & (truth < 30)].mean() > keep - 0.1
    assert labelled[truth >= 30].mean() < keep - 0.3


def test_a_trained_networks_thresholds_still_reject_when_scores_have_a_floor():
    """Some photos of each class are no more like it than a stranger is, and the best of 40 classes takes those."""
    random = np.random.default_rng(0)
    means = np.r_[unit(random.normal(size=(40, WIDTH))), np.zeros((1, WIDTH))]

    def photos(kind, count):
        return unit(random.exponential(8, (count, 1)) * means[kind] + random.normal(size=(count, WIDTH))).astype("f4")

    classes = [photos(kind, 30)[:, None] for kind in range(40)]
    head = Head(calibrate(classes, WIDTH, [photos(kind, 20) for kind in range(40)]))
    for kind, vectors in enumerate(classes):
        head.table.put(str(kind), Prototype.of(head.calibration.whitening(vectors)))
    known, strangers = (
        np.mean([decision.label is not None for decision in head.decide(queries)])
        for queries in (np.concatenate([photos(kind, 50) for kind in range(40)]), photos(40, 2000))
    )
    assert known > 0.95 and strangers < 0.98


def test_confidence_is_calibrated(trial):
    _, head, queries, truth = trial
    decisions = head.decide(queries[truth < 30])
    right = np.array([int(decision.top[0].label) for decision in decisions]) == truth[truth < 30]
    assert 0.5 < right.mean() < 0.97  # or any confidence near 1 would pass
    assert calibration_error(np.array([decision.confidence for decision in decisions]), right) < 0.05


def test_calibration_error_by_hand():
    assert calibration_error(np.array([0.95, 0.95, 0.25, 1.0]), np.array([1, 0, 0, 1])) == pytest.approx(1.15 / 4)


@pytest.mark.parametrize("count", [3, 200], ids=["fewer-photos-than-dimensions", "more"])
def test_whitening_is_the_inverse_root_of_the_shrunk_covariance(count):
    classes = [World().photos(kind, count) for kind in range(3)]
    scatter = np.concatenate([photos[:, 0] - photos[:, 0].mean(0) for photos in classes])
    covariance = scatter.T @ scatter / len(scatter)
    floor = 0.5 * np.trace(covariance) / WIDTH
    matrix = Whitening.fit(classes, WIDTH).matrix
    assert matrix @ (covariance + floor * np.eye(WIDTH)) @ matrix / floor == pytest.approx(np.eye(WIDTH), abs=1e-3)


def test_the_length_correction_by_hand():
    assert Prototype(np.array([0.6, 0.0]), 5).row(noise=0.55) == pytest.approx([0.6 / 0.5, 0])


def test_a_class_of_clashing_shots_does_not_capture_everything():
    table = Table(0.5, 2)
    table.put("sound", Prototype(np.array([0.7, 0.0]), 50))
    table.put("clashing", Prototype(np.array([0.02, 0.06]), 2))
    assert table.rank(np.array([[1, 0]], np.float32)).indices[0, 0] == 0


def test_views_are_the_six_poses():
    pixels = np.random.default_rng(0).integers(0, 256, (17, 4, 4, 3), np.uint8)
    views = embed_views(lambda batch: batch.reshape(len(batch), -1), pixels, 6)[16].reshape(6, 4, 4, 3)
    last = pixels[16]
    assert np.array_equal(views, [last, last[:, ::-1], last.swapaxes(0, 1), *(np.rot90(last, k) for k in (1, 2, 3))])
