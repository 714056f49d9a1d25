import numpy as np
import pytest
import torch

from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.calibration import SHARES, Calibration
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.fitting import calibrate
from fbn_runtime.head.prototypes import Prototype
from fbn_runtime.head.whitening import POWER, Whitening, unit
from fbn_training import fusion
from fbn_training.classification.session import SCALE, PhotoSession, PhotoTask
from fbn_training.classification.tail import Tail
from fbn_training.compressing.carrying import carry, old_to_new
from fbn_training.compressing.session import Compressor
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import FUSION_RATES, Recipe

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
NAMES = ["a", "a", "a", "b", "b", "b"]


def network(**settings):
    recipe = Recipe(**{"arch": "resnet8", "size": 16, "width": 8, "transforms": "none"} | settings)
    torch.manual_seed(0)
    embedder = Architecture.of(recipe).build()
    for _ in range(20):  # gives batch norm its statistics
        embedder(torch.tensor(PIXELS))
    return recipe, embedder


def task_of(whitening, known, names):
    calibration = Calibration(whitening, 0, np.ones(1), np.zeros((1, len(SHARES))), np.ones(1))
    return PhotoTask(calibration, known, names, CPU)


def learn(name, importance, **settings):
    """The tail after one session, its state before, and the loss before and after."""
    recipe, embedder = network(**settings)
    tail, before = Tail(embedder), {key: value.clone() for key, value in embedder.state_dict().items()}
    session = PhotoSession(tail, PIXELS, NAMES, recipe, turns=2)
    vectors = embedder.embed(PIXELS)
    task = task_of(Whitening.fit([vectors[:, None]], vectors.shape[1]), {}, NAMES)
    first = session.outcome(task, 0).losses.mean().item()
    Compressor(name, FUSION_RATES["plain"], [torch.tensor(importance)] * 2).learn(session, task)
    return tail, before, (first, session.outcome(task, 0).losses.mean().item())


def drift(tail, before):
    return (tail.weights[1] - before["backbone.stages.2.1.branch.3.weight"]).norm().item()


@pytest.mark.parametrize(
    ("settings", "block", "layers"),
    [
        ({}, "2.1", (0, 3)),
        ({"transforms": "rot4"}, "2.1", (0, 3)),
        ({"transforms": "rot8", "form": "features", "invariant": False, "arch": "resnet14"}, "2.2", (0, 3)),
        ({"transforms": "mirror", "arch": "resnet12"}, "3.1", (3, 6)),
    ],
    ids=["plain", "banks", "sampled-banks-and-two-blocks", "three-convolutions-a-block"],
)
def test_only_the_last_two_convolutions_change_and_the_cut_is_exact(settings, block, layers):
    tail, before, (first, last) = learn("plain", 1.0, **settings)
    changed = {key for key, value in tail.embedder.state_dict().items() if not value.equal(before[key])}
    assert changed == {f"backbone.stages.{block}.branch.{layer}.weight" for layer in layers}
    assert last < first
    cached = tail.activations(torch.tensor(PIXELS).split(4))
    np.testing.assert_allclose(tail.embed(cached), tail.embedder.embed(PIXELS), atol=1e-5)


def test_a_real_layer_keeps_to_the_bound_and_importance_and_errors_set_it():
    drifts = {}
    for name in FUSION_RATES:
        tail, before, _ = learn(name, 0.5)
        drifts[name] = drift(tail, before)
    step = 1.21 * FUSION_RATES["plain"] * before["backbone.stages.2.1.branch.3.weight"].norm()
    pulls = {"plain": fusion.DAMPING, "importance": 0.5 * fusion.DAMPING, "guided": 0.5 * fusion.LEAST_DAMPING}
    assert all(drifts[name] <= step * (1 - pull) / pull for name, pull in pulls.items())
    assert 0 < drifts["plain"] < drifts["importance"] < drifts["guided"]


def test_the_task_scores_as_the_head_would_with_the_query_left_out():
    vectors = unit(np.random.default_rng(0).random((5, 2, 6), np.float32) ** 3)
    vectors[0, 0, 0] = 0  # where the power is infinitely steep
    whitening = Whitening.fit([vectors], 6)
    whitened, known = whitening(vectors), {"old": Prototype(np.linspace(-0.3, 0.3, 6, dtype=np.float32), 3)}
    embeddings = torch.tensor(vectors, requires_grad=True)
    losses, error = task_of(whitening, known, ["old", "new", "new", "new", "single"])(embeddings)

    old, new = Prototype.merge([known["old"], Prototype.of(whitened[:1])]).mean, whitened[1:4].mean((0, 1))
    single = whitened[4].mean(0)
    cases = {0: ([known["old"].mean, new, single], 0), 1: ([old, whitened[2:4].mean((0, 1)), single], 1)}
    for photo, (means, label) in (cases | {4: ([old, new, whitened[4, 1]], 2)}).items():
        expected = -torch.tensor(SCALE * unit(np.stack(means)) @ whitened[photo, 0]).log_softmax(0)[label]
        assert losses[2 * photo].item() == pytest.approx(expected.item(), abs=0.01)
    assert 0 < error <= (losses > np.log(2)).float().mean()
    assert torch.autograd.grad(losses.sum(), embeddings)[0].isfinite().all()


def classes(seed, count=12, photos=60):
    """Rectified (classes, photos, 1, 24), which vary much more in some directions than in others."""
    means = np.random.default_rng(count).random((count, 1, 1, 24))
    scatter = np.random.default_rng(seed).normal(size=(count, photos, 1, 24)) * np.geomspace(0.5, 0.1, 24)
    return unit(np.abs(1 + means + scatter)).astype(np.float32)


def fitted(vectors):
    calibration = calibrate(list(vectors), 24)
    means, photos = zip(*(Prototype.of(calibration.whitening(group)) for group in vectors), strict=True)
    return BaseStatistics(tuple(map(str, range(len(vectors)))), np.stack(means), np.array(photos), calibration)


@pytest.mark.parametrize("photos", [60, 1], ids=["whitened", "no-scatter-known"])
def test_a_network_that_did_not_change_keeps_its_statistics(photos):
    base, probes = fitted(classes(0, photos=photos)), classes(1, 3).reshape(-1, 24)
    for name, array in carry(base, probes, probes).arrays().items():
        np.testing.assert_allclose(array, base.arrays()[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "change",
    [np.eye(24) + 0.03 * np.random.default_rng(2).normal(size=(24, 24)), np.diag(np.geomspace(0.7, 1.2, 24))],
    ids=["any-change", "tighter-classes"],
)
def test_carried_statistics_do_as_well_as_recomputed_ones_where_stale_ones_fail(change):
    def tuned(vectors):
        return unit(np.abs(vectors**POWER @ change) ** (1 / POWER)).astype(np.float32)

    def labelled_rightly(base):
        decisions = Head.from_base(base).decide(tuned(classes(3)).reshape(-1, 24), keep=0.95)
        return np.mean(np.repeat(base.names, 60) == [str(decision.label) for decision in decisions])

    stale, recomputed, probes = fitted(classes(0)), fitted(tuned(classes(0))), classes(1, 5).reshape(-1, 24)
    carried = carry(stale, probes, tuned(probes))
    assert labelled_rightly(carried) == pytest.approx(labelled_rightly(recomputed), abs=0.01)
    assert labelled_rightly(stale) < 0.5 < labelled_rightly(recomputed)
    np.testing.assert_allclose(carried.means, recomputed.means, atol=0.03)
    assert carried.calibration.noise == pytest.approx(recomputed.calibration.noise, abs=0.005)
    assert carried.calibration.threshold(5, 0.95) == pytest.approx(recomputed.calibration.threshold(5, 0.95), abs=0.01)


def test_the_map_is_the_identity_where_the_shots_say_nothing():
    before = np.random.default_rng(0).normal(size=(200, 3)) * [1, 1, 0]
    np.testing.assert_allclose(old_to_new(before, 2 * before, np.eye(3)), np.diag([2, 2, 1]), atol=0.01)
