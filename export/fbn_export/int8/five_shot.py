"""What a change of precision costs a user: the accuracy of classes enrolled from five shots."""

import numpy as np

from fbn_runtime.head.prototypes import Prototype, Table
from fbn_runtime.head.whitening import Whitening

SHOTS = 5
DRAWS = 50


class FiveShot:
    """Rehearses enrolment through the device's head, with the same draws of shots for every precision.

    `exact`, (N, D), are the float embeddings of images with `labels`, (N,); each class has over five. Half
    of the classes are scored at a time, under a whitening fitted on the other half, as new classes would be.
    """

    def __init__(self, exact: np.ndarray, labels: np.ndarray) -> None:
        self._members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self._whitenings = [
            Whitening.fit([exact[rows, None] for rows in self._members[1 - half :: 2]], exact.shape[1])
            for half in (0, 1)
        ]

    def accuracy(self, embeddings: np.ndarray, shots: np.ndarray | None = None) -> float:
        """The percentage of queries, among `embeddings` of the same images, that get their own class.

        Classes are enrolled from `shots`, other embeddings of those images, if they are given.
        """
        rng = np.random.default_rng(0)
        right = []
        for half, whitening in enumerate(self._whitenings):
            whitened = whitening(embeddings)
            enrolled = whitened if shots is None else whitening(shots)
            table = Table(0.0, whitened.shape[1])  # equal shot counts need no correction
            for _ in range(DRAWS):
                drawn = [rng.permutation(rows) for rows in self._members]
                for label, rows in enumerate(drawn):
                    table.put(str(label), Prototype.of(enrolled[rows[:SHOTS], None]))
                for label in range(half, len(drawn), 2):
                    right.append(table.rank(whitened[drawn[label][SHOTS:]]).indices[:, 0] == label)
        return 100 * float(np.concatenate(right).mean())
