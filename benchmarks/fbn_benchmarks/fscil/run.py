"""Runs the protocol: enrols each session into a real gallery, and scores the test photos after it."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fbn_benchmarks.fscil.figures import Figures, auroc, by_class, figures, mean, summary
from fbn_benchmarks.fscil.peers import installed_peers
from fbn_benchmarks.fscil.protocol import Classes, Protocol
from fbn_benchmarks.remembering import Remembering
from fbn_runtime import FbnError, Recognizer
from fbn_runtime.backends import Backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress, quietly
from fbn_runtime.evaluation.accuracy import calibration_error
from fbn_runtime.gallery.head_cache import LiveHead
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.detections import Detection
from fbn_runtime.head.whitening import Whitening

OURS = "fbn"


class Run:
    """Embeds the test and base photos once, for any number of draws. `turned` test photos are a quarter turn off."""

    def __init__(self, protocol: Protocol, bundle: Bundle, backend: Backend, progress: Progress = quietly) -> None:
        protocol.check_base(bundle.base_classes)
        self.protocol, self.bundle, self.backend, self.progress = protocol, bundle, Remembering(backend), progress
        upright, turned = [], []
        for name in progress(protocol.classes, "Embedding the test photos"):
            pixels = self._read(protocol.test[name])
            upright.append(backend.embed(pixels))
            turned.append(backend.embed(np.ascontiguousarray(np.rot90(pixels, 1, (1, 2)))))
        self.truth = np.repeat(np.arange(len(upright)), [len(vectors) for vectors in upright])
        self.queries = np.concatenate(upright + turned)
        photos = progress(protocol.base.values(), "Embedding the base photos")
        base = [backend.embed(self._read(paths)) for paths in photos]
        self.peers = {name: peer(base, self.queries) for name, peer in installed_peers().items()}
        self._whitened: tuple[Whitening, np.ndarray] | None = None
        self._at_first: list[Detection] = []

    def measure(self, shots: int | None, draws: int) -> dict[str, Any]:
        """The figures of each head with the `official` shots, if there are any, and as a mean over random draws."""
        protocol, shots = self.protocol, shots or self.protocol.shots
        if draws > 1 and all(len(protocol.train[name]) <= shots for name in protocol.classes[protocol.seen[0] :]):
            logging.getLogger("fbn").warning("No new class has more than %d photos, so there is one draw.", shots)
            draws = 1
        trials = [self._trial(protocol.draw(shots, seed)) for seed in self.progress(range(draws), "Draws")]
        official = self._trial(protocol.official)[0] if protocol.official else {}
        return {
            "model": self.bundle.source,
            "model_id": self.bundle.model_id,
            "size": self.bundle.preprocessing.size,
            "precision": self.bundle.precision,
            "shots": shots,
            "draws": draws,
            "classes_by_session": protocol.seen,
            "official": {name: mean([row]) for name, row in official.items()},
            "heads": {name: summary([heads[name] for heads, _ in trials]) for name in (OURS, *self.peers)},
            "unknowns": mean([unknowns for _, unknowns in trials]),
        }

    def _trial(self, sessions: list[Classes]) -> tuple[dict[str, Figures], Figures]:
        """Each head's figures, and ours on unknown objects."""
        ours, unknowns = self._ours(sessions)
        shots = [[self.backend.embed(self._read(paths)) for paths in session.values()] for session in sessions]
        answers = {OURS: ours}
        for name, peer in self.peers.items():
            scores = peer.scores(shots)
            answers[name] = [scores[:, :known].argmax(1) for known in self.protocol.seen]
        return {name: self._figures(given) for name, given in answers.items()}, unknowns

    def _ours(self, sessions: list[Classes]) -> tuple[list[np.ndarray], Figures]:
        upright = self.queries[: len(self.truth)]
        with (
            tempfile.TemporaryDirectory() as folder,
            Recognizer(self.bundle, Path(folder, "g.db"), self.backend) as fbn,
        ):
            head = LiveHead(self.bundle, fbn.gallery, fbn.intake, quietly)
            if not self.bundle.base:
                fbn.enroll_classes(self.protocol.base)
            self._at_first = self._at_first or fbn.classify(upright)
            answers = [self._firsts(head.current())]
            for session in sessions:
                fbn.enroll_classes(session)
                answers.append(self._firsts(head.current()))
            return answers, self._unknowns(self._at_first, fbn.classify(upright))

    def _firsts(self, head: Head) -> np.ndarray:
        """The class that `head.decide` ranks first for each query, without the cost of a record for each."""
        whitening = head.calibration.whitening
        if not self._whitened or self._whitened[0] is not whitening:
            self._whitened = whitening, whitening(self.queries)
        numbers = np.array([self.protocol.classes.index(name) for name in head.table.names])
        return numbers[head.table.rank(self._whitened[1]).indices[:, 0]]

    def _figures(self, answers: list[np.ndarray]) -> Figures:
        upright, turned = np.split(np.stack(answers), 2, axis=1)
        return figures(list(upright), self.truth, self.protocol.seen) | {
            "turned": by_class(turned[-1], self.truth).mean()
        }

    def _unknowns(self, before: list[Detection], after: list[Detection]) -> Figures:
        """Until they are enrolled, the new classes stand for unknown objects. Shares are of photos."""
        is_base = self.truth < self.protocol.seen[0]
        scores = np.array([decision.top[0].score for decision in before])
        admitted, kept = (np.array([each.label is not None for each in decisions]) for decisions in (before, after))
        confidences = np.array([decision.confidence for decision in after])
        right = np.array(self.protocol.classes)[self.truth] == [decision.top[0].label for decision in after]
        return {
            "auroc": 100 * auroc(scores[is_base], scores[~is_base]),
            "unknown_admitted": 100 * admitted[~is_base].mean(),
            "known_kept": 100 * kept.mean(),
            "new_kept": 100 * kept[~is_base].mean(),
            "calibration_error": calibration_error(confidences, right),
        }

    def _read(self, paths: list[Path]) -> np.ndarray:
        pixels, readable = self.bundle.preprocessing.read_all(paths)
        if not readable:
            raise FbnError(f"None of the photos taken from {paths[0].parent} can be read. Mend or remove them.")
        return pixels
