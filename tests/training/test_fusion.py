"""Fusion and importance on bare tensors: neither knows anything of classes."""

import pytest
import torch

from fbn_training import fusion
from fbn_training.fusion import Fusion, damping
from fbn_training.importance import RADIUS, accumulated, importance_of, worst_perturbation
from fbn_training.loop.muon import Muon

RATE, STEEPEST = 0.1, 2.0
# Each optimiser, and the most that one of its steps moves a weight under a steady gradient of up to STEEPEST.
OPTIMISERS = {
    "sgd": (lambda weights: torch.optim.SGD(weights, RATE), RATE * STEEPEST),
    "momentum": (lambda weights: torch.optim.SGD(weights, RATE, momentum=0.9), RATE * STEEPEST / 0.1),
    "adam": (lambda weights: torch.optim.Adam(weights, RATE), RATE),
    "muon": (lambda weights: Muon(weights, RATE, 0, torch.float32), RATE * 1.21),  # its largest singular value
}


def drift(make, importance, error, gradient, steps=300):
    """The furthest that each weight got."""
    start = torch.linspace(-1, 1, 6).view(2, 3)
    weight, furthest = start.clone().requires_grad_(), torch.zeros(2, 3)
    fused = Fusion(make([weight]), importance and [torch.tensor(importance)])
    for _ in range(steps):
        weight.grad = gradient()
        fused.step(error)
        furthest = furthest.maximum((weight.detach() - start).abs())
    return furthest


def steady():
    return STEEPEST * torch.tensor([[1.0, -1, 1], [1, 1, -1]])


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize("error", [0, 0.5])
def test_drift_keeps_to_its_bound_with_any_optimiser(name, error):
    make, step = OPTIMISERS[name]
    pull = (0.3 - 0.4 * error) * torch.tensor([1, 0.5, 0.3])
    share = drift(make, [1, 0.5, 0.3], error, steady) / (step * (1 - pull) / pull)
    assert share.max() <= 1.001
    assert share.min() > (0.2 if name == "muon" else 0.99)  # a steady gradient is the worst case, and reaches it


def test_no_sequence_of_gradients_breaks_the_bound():
    generator = torch.Generator().manual_seed(0)
    furthest = drift(
        OPTIMISERS["sgd"][0], None, 0, lambda: steady() * torch.randn(2, 3, generator=generator).add(1).sign()
    )
    assert 0.9 < furthest.max() / (RATE * STEEPEST * 0.7 / 0.3) <= 1.001


def test_the_floors_keep_a_bound_for_a_hopeless_task_and_a_weight_of_no_importance():
    pull = fusion.LEAST_DAMPING * fusion.LEAST_IMPORTANCE
    furthest = drift(OPTIMISERS["sgd"][0], [0.0], 1, steady, steps=2000)
    assert furthest.max().item() == pytest.approx(RATE * STEEPEST * (1 - pull) / pull, rel=1e-3)


def test_damping_by_hand():
    assert [damping(error) for error in (0, 0.25, 0.75, 1)] == pytest.approx([0.3, 0.2, 0.05, 0.05])


def test_one_step_by_hand_over_two_groups_one_without_a_gradient():
    moved, still = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    optimiser = torch.optim.SGD([{"params": [still]}, {"params": [moved], "lr": 1}], lr=5)
    fused = Fusion(optimiser, [torch.ones(1), torch.tensor([1, 0.5])])
    moved.grad = torch.tensor([-1.0, -1.0])
    fused.step()
    assert moved.tolist() == pytest.approx([1.7, 1.85]) and still.item() == 1


def test_the_worst_perturbation_beats_random_ones_and_leaves_the_weights_alone():
    generator = torch.Generator().manual_seed(0)
    inputs, targets, start = (torch.randn(shape, generator=generator) for shape in ((40, 8), (40,), (8,)))
    weight = start.clone().requires_grad_()

    def loss(change=0):
        return (inputs @ (weight + change) - targets).square().mean()

    (worst,) = worst_perturbation([weight], loss)
    assert weight.detach().equal(start) and worst.norm().item() == pytest.approx(RADIUS * start.norm().item())
    others = torch.nn.functional.normalize(torch.randn(200, 8, generator=generator)) * worst.norm()
    assert all(loss(worst) > loss(other) for other in others)


def test_importance_is_scaled_in_each_layer_and_is_zero_where_the_loss_is_blind():
    weights = [torch.ones(3, requires_grad=True), torch.full((2,), 100.0, requires_grad=True)]
    weights.append(torch.ones(1, requires_grad=True))

    def loss():
        return weights[0] @ torch.tensor([-4.0, 1, 0]) + weights[1] @ torch.tensor([1e-3, 2e-3]) + 0 * weights[2].sum()

    found = importance_of(weights, [loss, loss])
    assert torch.cat(found).tolist() == pytest.approx([1, 0.25, 0, 0.5, 1, 0])
    assert accumulated(found[:1], [torch.tensor([0, 0.5, 0.1])])[0].tolist() == pytest.approx([1, 0.5, 0.1])
