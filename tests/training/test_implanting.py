import numpy as np
import pytest
import torch
from torch.nn import functional

from fbn_runtime.errors import FbnError
from fbn_training.classification.trainer import ClassifierTrainer
from fbn_training.distributed import World
from fbn_training.loop import implanting
from fbn_training.loop.implanting import Episodes, implant, implanting_loss
from fbn_training.recipe import Recipe

LABELS = np.repeat(np.arange(4), 12)
NOISE = np.random.default_rng(0).integers(0, 160, (48, 8, 8, 3))
PIXELS = (NOISE + 30 * np.eye(4, 3)[LABELS, None, None]).astype(np.uint8)


def trainer(**settings):
    recipe = Recipe(
        **{"arch": "resnet8", "size": 8, "width": 8, "epochs": 3, "batch_size": 16, "implanting": True} | settings
    )
    return ClassifierTrainer(recipe, PIXELS, LABELS, torch.device("cpu"))


def same(one, other):
    return all(tensor.equal(other.state()[name]) for name, tensor in one.state().items())


@pytest.mark.parametrize(
    ("counts", "batch", "shape"),
    [([9] * 10, 16, (4, 4)), ([9, 9, 9], 20, (3, 6)), ([1, 9], 4, (2, 2))],
    ids=["many-classes", "too-few-classes", "a-class-of-one"],
)
def test_an_episode_has_distinct_classes_with_equal_shots(counts, batch, shape):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    rows, ratios = Episodes(labels, batch).draw(50, np.random.default_rng(0))
    assert ratios.shape == (50, shape[0]) and set(labels[rows].ravel()) == set(labels)
    for episode in rows.numpy().reshape(50, *shape):
        assert (labels[episode] == labels[episode[:, :1]]).all() and len(set(labels[episode[:, 0]])) == shape[0]
        assert all(len(set(shots)) == min(shape[1], counts[labels[shots[0]]]) for shots in episode)


def test_ratios_follow_the_papers_beta_distribution():
    _, ratios = Episodes(LABELS, 16).draw(500, np.random.default_rng(0))
    assert (ratios.mean().item(), ratios.var().item()) == pytest.approx((1 / 2, 1 / 16), rel=0.05)


def test_a_synthetic_class_blends_two_real_ones_at_one_ratio():
    episode = torch.tensor([[[0.0], [4]], [[8], [12]], [[100], [200]]])
    assert implant(episode, torch.tensor([0.5, 0.25, 1]))[3:, :, 0].tolist() == [[50, 102], [2, 6], [100, 200]]


def test_the_loss_is_that_of_each_query_against_supports_that_leave_it_out():
    embeddings, ratios = torch.rand(12, 5, generator=torch.Generator().manual_seed(0)), torch.tensor([0.3, 0.5, 0.8])
    episode = functional.normalize(
        implant(functional.normalize(embeddings - embeddings.mean(0)).view(3, 4, 5), ratios), dim=2
    )
    losses = []
    for shot in range(4):
        prototypes = functional.normalize(episode[:, [other for other in range(4) if other != shot]].mean(1))
        losses.append(functional.cross_entropy(implanting.SCALE * episode[:, shot] @ prototypes.T, torch.arange(6)))
    torch.testing.assert_close(implanting_loss(embeddings, ratios), implanting.WEIGHT * torch.stack(losses).mean())


def test_only_the_last_third_differs_from_a_usual_run_and_it_resumes_exactly():
    usual, unbroken, resumed = trainer(implanting=False), trainer(), trainer()
    for _ in range(2):
        usual.run_epoch(), unbroken.run_epoch()
    assert same(usual, unbroken)
    resumed.restore({name: tensor.clone() for name, tensor in usual.state().items()})
    for each in (usual, unbroken, resumed):
        each.run_epoch()
    assert same(resumed, unbroken) and not same(usual, unbroken)
    assert usual.state()["adam.0.step"] == unbroken.state()["adam.0.step"] == 9


def test_the_loss_draws_classes_tighter():
    embeddings = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)) + 2 * torch.eye(3, 5)[:, None]
    before = embeddings.var(1).sum() / embeddings.mean(1).var(0).sum()
    optimiser = torch.optim.Adam([embeddings.requires_grad_()], 0.1)
    for _ in range(60):
        optimiser.zero_grad()
        implanting_loss(embeddings.flatten(0, 1), torch.full((3,), 0.5)).backward()
        optimiser.step()
    assert embeddings.var(1).sum() / embeddings.mean(1).var(0).sum() < 0.2 * before


def test_an_episode_adds_its_loss_to_the_usual_one():
    run = trainer(epochs=1)
    episode = next(run.batches())
    extra = run.model(episode) - run.model(episode._replace(ratios=None))
    assert extra.item() == pytest.approx(implanting_loss(run.embedder(episode.images), episode.ratios).item(), rel=0.05)


def test_each_process_gets_whole_episodes_of_its_own():
    batches = []
    for rank in range(2):
        run = trainer(epochs=1, batch_size=32)
        run.world, run.episodes = World(rank, 2), Episodes(LABELS, 16)
        batches.append(next(run.batches()))
    for batch in batches:
        assert len(batch.images) == 16 and (batch.labels.view(4, 4) == batch.labels[::4, None]).all()
    assert not batches[0].rows.equal(batches[1].rows)


def test_a_batch_too_small_for_an_episode_is_refused():
    with pytest.raises(FbnError, match="Implanting needs a batch_size"):
        trainer(batch_size=3)
