"""The ways to learn a session that are compared. All tune the same two layers, on the same views and loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fbn_training.compressing.session import Compressor, Session, Task, tuning_optimiser
from fbn_training.recipe import FUSION_RATES

FUSIONS = {"+ fusion": "plain", "+ importance": "importance", "+ error guidance": "guided"}
# Each method's best on validation, among the rates whose carried statistics stay within a point of recomputed ones.
RATES = {name: FUSION_RATES[fusion] for name, fusion in FUSIONS.items()}
RATES |= {"naive fine-tuning": 0.001, "EWC": 0.001, "IMM": 0.002}
EWC_STRENGTH = 100
FISHER_DRAWS = 8


class FineTuning:
    def __init__(self, rate: float) -> None:
        self.rate = rate

    def learn(self, session: Session, task: Task) -> None:
        optimiser = tuning_optimiser(session.weights, self.rate)
        session.tune(task, lambda error: optimiser.step())


class Imm(FineTuning):
    """Mean-IMM (Lee et al. 2017): the network is the mean of the base one and of each session's fine-tuned one."""

    networks = 1

    def learn(self, session: Session, task: Task) -> None:
        means = [weight.detach().clone() for weight in session.weights]
        super().learn(session, task)
        self.networks += 1
        with torch.no_grad():
            for weight, mean in zip(session.weights, means, strict=True):
                weight.lerp_(mean, 1 - 1 / self.networks)


class Ewc(FineTuning):
    """Kirkpatrick et al. 2017: adds λ/2 · Σ F (θ − θ*)² to the loss, with F summed over the sessions so far."""

    def __init__(self, rate: float, information: list[Tensor]) -> None:
        self.rate, self.information = rate, information

    def learn(self, session: Session, task: Task) -> None:
        weights = session.weights
        optimiser, anchors = tuning_optimiser(weights, self.rate), [weight.detach().clone() for weight in weights]

        def update(error: float) -> None:
            for weight, anchor, information in zip(weights, anchors, self.information, strict=True):
                (EWC_STRENGTH / 2 * information * (weight - anchor).square()).sum().backward()
            optimiser.step()

        session.tune(task, update)
        self.information = [old + new for old, new in zip(self.information, fisher(session, task), strict=True)]


def start(name: str, rate: float, importance: Sequence[Tensor], base: Session, task: Task) -> Compressor | FineTuning:
    """A method as it stands at the end of the `base` session, whose `task` that was."""
    if name in FUSIONS:
        return Compressor(FUSIONS[name], rate, importance)
    if name == "EWC":
        return Ewc(rate, fisher(base, task))
    return Imm(rate) if name == "IMM" else FineTuning(rate)


def fisher(session: Session, task: Task) -> list[Tensor]:
    """The mean square of a view's gradient, from sums under random signs, in which the cross terms cancel."""
    losses, generator = session.outcome(task, 0).losses, torch.Generator().manual_seed(0)
    signs = torch.randint(2, (FISHER_DRAWS, len(losses)), generator=generator).to(losses) * 2 - 1
    sums = [torch.autograd.grad(losses, session.weights, row, retain_graph=True) for row in signs]
    return [torch.stack(layer).square().mean(0) / len(losses) for layer in zip(*sums, strict=True)]
