from pathlib import Path

import numpy as np
import pytest
import torch

from fbn_runtime.errors import FbnError
from fbn_training.classification.trainer import ClassifierTrainer
from fbn_training.data import augment
from fbn_training.data.photos import Photos
from fbn_training.data.pixels import Pixels
from fbn_training.loop.losses import Objective, PrototypeLoss
from fbn_training.loop.muon import Muon, orthogonalised
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

TINY = Architecture.of(Recipe(width=4))


def noise(count, size=8):
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)


def photos_of(*counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    paths = tuple(Path(str(row)) for row in range(len(labels)))
    return Photos(tuple("abc"[: len(counts)]), paths, Pixels.store(noise(len(labels)), 8), labels)


def rows(photos):
    return [int(path.name) for path in photos.paths]


def test_the_tail_of_each_class_is_held_out_and_a_tiny_class_keeps_all():
    trained, held_out = photos_of(20, 1, 10).split(0.1)
    assert rows(held_out) == [18, 19, 30]
    assert rows(trained) == [*range(18), *range(20, 30)]
    assert list(held_out.by_class()) == ["a", "c"]


def test_a_sample_is_shared_among_classes_and_spread_over_each():
    photos = photos_of(100, 2, 50)
    sample = photos.sample(22)
    assert np.bincount(sample.labels).tolist() == [10, 2, 10]
    assert np.diff([0, *rows(sample)[:10], 100]).max() < 20
    np.testing.assert_array_equal(sample.pixels[:], photos.pixels[rows(sample)])
    assert len(photos.sample(1000)) == len(photos)


def test_prototype_loss_matches_a_case_worked_by_hand():
    loss = PrototypeLoss(2, 2, scale=16)
    loss.prototypes.data = torch.tensor([[2.0, 0], [0, 0.5]])
    # The cosines are 0.6 and 0.8, whatever the lengths.
    value = loss(torch.tensor([[3.0, 4.0]]), torch.tensor([0]))
    assert value.item() == pytest.approx(np.log1p(np.exp(16 * 0.2)))


def test_smoothed_and_pasted_labels_give_torchs_cross_entropy():
    torch.manual_seed(0)
    loss, features, labels = PrototypeLoss(5, 3, 16, smoothing=0.2), torch.randn(4, 3), torch.tensor([4, 0, 0, 2])
    pasted, targets = torch.tensor([0.3, 0, 0.1, 0.5]), torch.eye(5)[labels]
    logits = 16 * torch.cosine_similarity(features[:, None], loss.prototypes, dim=2)
    expected = torch.nn.CrossEntropyLoss(label_smoothing=0.2)(logits, targets.lerp(targets.roll(1, 0), pasted[:, None]))
    torch.testing.assert_close(loss(features, labels, pasted), expected)


def test_without_a_projection_the_class_loss_sees_only_the_last_stage():
    torch.manual_seed(0)
    objective = Objective(TINY, Recipe(projection=False, gamma=0), classes=2, photos=5)
    features = torch.randn(3, TINY.embedding_width, requires_grad=True)
    objective(features, torch.tensor([0, 1, 1]), torch.arange(3)).backward()
    assert features.grad.any(0).tolist() == [False] * 6 + [True] * 8
    assert all(weight.grad is not None for weight in objective.parameters())  # or several processes would stall


def test_the_instance_loss_is_weighted_by_gamma():
    torch.manual_seed(0)
    objective = Objective(TINY, Recipe(gamma=0.1), classes=2, photos=5)
    features, labels, places = torch.randn(3, TINY.embedding_width), torch.tensor([0, 1, 1]), torch.tensor([4, 0, 2])
    projected = objective.projection(features)
    extra = objective(features, labels, places) - objective.classes(projected, labels)
    torch.testing.assert_close(extra, 0.1 * objective.instances(projected, places))


@pytest.mark.parametrize("shape", [(8, 72), (64, 27)], ids=["wide", "tall"])
def test_orthogonalising_evens_out_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, -1, min(shape)) @ right
    core = left.T @ orthogonalised(matrix[None])[0] @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25


def test_muon_on_filters_follows_torch_on_matrices():
    torch.manual_seed(0)
    filters = [torch.randn(4, 3, 3, 3).to(memory_format=torch.channels_last) for _ in range(2)]
    matrices = [weight.flatten(1).clone() for weight in filters]
    ours = Muon(filters, lr=0.1, weight_decay=0.5, dtype=torch.float32)
    theirs = torch.optim.Muon(matrices, lr=0.1, weight_decay=0.5, momentum=0.9, ns_steps=4)
    for _ in range(3):
        for weight, matrix in zip(filters, matrices, strict=True):
            weight.grad = torch.randn_like(weight)
            matrix.grad = weight.grad.flatten(1).clone()
        ours.step()
        theirs.step()
    for weight, matrix in zip(filters, matrices, strict=True):
        torch.testing.assert_close(weight.flatten(1), matrix, atol=5e-3, rtol=0)  # torch's is in bfloat16


@pytest.mark.parametrize("mirror", [False, True])
def test_augmentation_that_is_turned_off_changes_nothing(mirror):
    pixels = torch.tensor(noise(16))
    views = augment.Augmentation(1, 0, mirror, 0).draw(16, torch.Generator().manual_seed(0))
    images = augment.apply(pixels, views).round()
    same, mirrored = ((images == expected).flatten(1).all(1) for expected in (pixels, pixels.flip(2)))
    assert (same | mirrored).all() and same.any() and mirrored.any() == mirror


def test_each_photo_gets_a_view_of_its_own():
    pixels = torch.tensor(noise(1)).expand(8, -1, -1, -1)
    images = augment.apply(pixels, augment.Augmentation(0.7, 15, True, 0.5).draw(8, torch.Generator()))
    assert len(images.unique(dim=0)) == 8 and images.min() >= 0 and images.max() <= 255


def small_trainer(device="cpu", **settings):
    recipe = Recipe(**{"size": 8, "width": 8, "epochs": 30, "crop": 1, "rotation": 0, **settings})
    return ClassifierTrainer(recipe, noise(8, recipe.size), np.arange(8) % 2, torch.device(device))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [{}, {"projection": False, "smoothing": 0.01, "shift": 1, "cutmix": 0.1}])
def test_the_loss_falls_across_a_restore(device, settings):
    before, after = small_trainer(device, **settings), small_trainer(device, **settings)
    first = before.run_epoch()
    after.restore({name: tensor.cpu() for name, tensor in before.state().items()})
    assert [after.run_epoch() for _ in range(29)][-1] < first / 2


def test_the_seed_decides_and_the_callers_generator_is_left_alone():
    state = torch.get_rng_state()
    losses = [small_trainer(seed=seed).run_epoch() for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_after_one_step_the_finished_network_answers_as_it_does_in_training():
    trainer = small_trainer(epochs=1, size=16, mirror=False, colour=0)
    trainer.run_epoch()
    finished = trainer.finish().embed(noise(8, 16))
    np.testing.assert_allclose(finished, trainer.embedder.train()(torch.tensor(noise(8, 16))).detach(), atol=5e-3)


def test_divergence_is_an_error():
    trainer = small_trainer()
    trainer.objective.classes.prototypes.data[0, 0] = torch.nan
    with pytest.raises(FbnError, match="diverged in epoch 1"):
        trainer.run_epoch()


def test_erasing_blanks_one_square_of_each_view():
    pixels = torch.tensor(noise(16, 16))
    images = augment.apply(pixels, augment.Augmentation(1, 0, False, 0, 0.5).draw(16, torch.Generator().manual_seed(0)))
    blanked = (images.round() != pixels).any(3)
    assert blanked.any() and blanked.sum((1, 2)).max() <= 8 * 8
    assert torch.equal(blanked, blanked.any(1, keepdim=True) & blanked.any(2, keepdim=True))


def test_a_shift_moves_by_whole_pixels():
    generator, pixels = torch.Generator().manual_seed(0), torch.zeros(200, 12, 12, 3, dtype=torch.uint8)
    pixels[:, 6, 6] = 255
    views = augment.shifted(augment.Augmentation(1, 0, False, 0).draw(200, generator), 2, 12, generator)
    images = augment.apply(pixels, views).round()[..., 0]
    assert images.unique().tolist() == [0, 255]
    assert images.any(0).nonzero().tolist() == [[row, column] for row in range(4, 9) for column in range(4, 9)]


def test_a_pasted_square_shows_the_image_before_and_its_share_is_told():
    images = torch.arange(200.0).view(-1, 1, 1, 1).expand(-1, 16, 16, 3)
    mixed, shares = augment.cutmix(images, augment.draw_patches(200, 0.6, 16, torch.Generator().manual_seed(0)))
    torch.testing.assert_close(mixed.mean((1, 2, 3)), images[:, 0, 0, 0].lerp(images[:, 0, 0, 0].roll(1), shares))
    assert (shares > 0).float().mean() == pytest.approx(0.6, abs=0.1) and shares.max() < 0.5
