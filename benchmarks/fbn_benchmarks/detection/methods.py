"""Four ways to learn the sessions. All start from one network, and end in our head."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from fbn_benchmarks.imco.methods import FineTuning
from fbn_runtime.head.classifier import Head
from fbn_training.checkpoint import Checkpoint
from fbn_training.compressing.carrying import carry
from fbn_training.compressing.session import Compressor
from fbn_training.detection.rows import enrolled, with_rows
from fbn_training.detection.session import RegionSession

FROZEN, CLASSIFIER, NAIVE, FULL = METHODS = "frozen prototypes", "TFA", "naive fine-tuning", "full method"


class Model(NamedTuple):
    """All that a method changes."""

    embedder: nn.Module
    head: Head


def learn(method: str, checkpoint: Checkpoint, sessions: Sequence[RegionSession], rate: float) -> Model:
    """One session after another, each with its own shots alone."""
    detector, base = checkpoint.detector, checkpoint.base
    if method == FROZEN:
        head = Head.from_base(base)
        for session in sessions:
            for name, prototype in enrolled(session, base).items():
                head.table.put(name, prototype)
        return Model(copy.deepcopy(detector.embedder), head)

    original = copy.deepcopy(detector.embedder.state_dict())
    tuner = Compressor("guided", rate, checkpoint.importance) if method == FULL else FineTuning(rate)
    for session in sessions:
        base = with_rows(base, session, base.prototypes())
        if method != CLASSIFIER:
            before = session.probes()
            tuner.learn(session, session.task(base.calibration, base.prototypes()))
            base = carry(base, before, session.probes())
    model = Model(copy.deepcopy(detector.embedder), Head.from_base(base))
    detector.embedder.load_state_dict(original)
    return model
