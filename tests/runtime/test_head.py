import numpy as np
import pytest

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.views import embed_views
from fbn_runtime.evaluation.accuracy import calibration_error
from fbn_runtime.head.calibration import SHARES, Calibration
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import calibrate
from fbn_runtime.head.prototypes import Prototype, Table
from fbn_runtime.head.regions import Regions
from fbn_runtime.head.whitening import Whitening, unit
from tests.runtime import fish_embeddings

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


def head_of(calibration, classes):
    head = Head(calibration)
    for kind, photos in enumerate(classes):
        head.table.put(str(kind), Prototype.of(calibration.whitening(photos)))
    return head


def labelled(head, queries, keep=0.95):
    return np.mean([each.label is not None for each in head.decide(queries, keep)])


@pytest.fixture(scope="module")
def trial():
    """20 base classes and 10 five-shot ones, with queries of those and of 10 unknown classes."""
    world = World()
    classes = [world.photos(kind, 60 if kind < 20 else 5) for kind in range(30)]
    head = head_of(calibrate(classes[:20], WIDTH), classes)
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
    """6% of the photos are no more like their class than a stranger is, and the best of 40 classes takes those.

    The threshold lies among them, so most strangers pass. Half a deviation below that, nearly all would.
    """
    random = np.random.default_rng(0)
    means = np.r_[unit(random.normal(size=(40, WIDTH))), np.zeros((1, WIDTH))]

    def photos(kind, count):
        clarity = np.where(random.random((count, 1)) < 0.06, 0, random.uniform(4, 30, (count, 1)))
        return unit(clarity * means[kind] + random.normal(size=(count, WIDTH))).astype("f4")

    classes = [photos(kind, 30)[:, None] for kind in range(40)]
    calibration = calibrate(classes, WIDTH, [photos(kind, 20) for kind in range(40)])
    known, strangers = np.concatenate([photos(kind, 50) for kind in range(40)]), photos(40, 2000)
    for shots in (30, 5):
        head = head_of(calibration, [vectors[:shots] for vectors in classes])
        assert labelled(head, known) > 0.95 and labelled(head, strangers) < 0.85


@pytest.fixture(scope="module")
def fish():
    """13 base species and 5 of five shots. The bounds on it lie a few photos below what the head reaches."""
    train, test, everyday = fish_embeddings.load()
    head = head_of(calibrate(train[: fish_embeddings.BASE], everyday.shape[-1]), train)
    return head, [photos[:, 0] for photos in test], everyday[:, 0]


def test_real_fish_are_named(fish):
    """Plain mean prototypes get 0.82 and 0.61."""
    head, test, _ = fish
    right = [np.mean([each.top[0].label == name for each in head.decide(test[int(name)])]) for name in head.names]
    assert np.mean(right[: fish_embeddings.BASE]) > 0.86 and np.mean(right[fish_embeddings.BASE :]) > 0.625


@pytest.mark.parametrize(("keep", "most_species", "most_objects"), [(0.95, 0.76, 0.35), (0.8, 0.36, 0.07)])
def test_real_fish_are_kept_and_real_strangers_rejected(fish, keep, most_species, most_objects):
    head, test, everyday = fish
    known, unseen = np.concatenate(test[: len(head.names)]), np.concatenate(test[len(head.names) :])
    assert labelled(head, known, keep) > keep - 0.01
    assert labelled(head, unseen, keep) < most_species and labelled(head, everyday, keep) < most_objects


def test_a_detectors_confidence_is_a_sigmoid_and_only_proposals_are_dropped():
    """With objectness 0.5, the first two regions score 1.2 and 0.8; the third scores 0.2, under the even 0.7."""
    whitening = Whitening(1.0, np.zeros(2, "f4"), np.eye(2, dtype="f4"))
    calibration = Calibration(whitening, 0.0, np.array([1]), np.full((1, len(SHARES)), 0.7), np.array([10.0]))
    head = head_of(calibration, [np.array([[[1, 0]]], "f4")])
    boxes = np.array([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.4], [0.5, 0.5, 1, 1]])
    regions = Regions(boxes, np.full(3, 0.5), np.array([[1, 0], [0.6, 0.8], [0, 1]], "f4"), Box(10, 0, 30, 40))
    proposed, certain = head.detect([regions, regions._replace(certain=True)], keep=0.6)
    assert [each.confidence for each in certain] == pytest.approx(1 / (1 + np.exp([-5, -1, 5])))
    assert [each.label for each in certain] == ["0", "0", None]
    assert proposed == certain[:1] and proposed[0].box == (10, 0, 20, 20)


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
