"""Runs the protocol: enrols each session into a real gallery, and scores the test photos after it."""

import hashlib
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fbn_benchmarks.fscil.peers import installed_peers
from fbn_benchmarks.fscil.protocol import Protocol
from fbn_runtime import Recognizer
from fbn_runtime.backends import Backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress
from fbn_runtime.evaluation import calibration_error
from fbn_runtime.head import Decision


class Remembering:
    """A backend that embeds each distinct image once, since draws share most of their shots."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.batch, self._backend = backend.name, backend.batch, backend
        self._vectors: dict[bytes, np.ndarray] = {}

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        keys = [hashlib.sha256(image.tobytes()).digest() for image in pixels]
        if fresh := [index for index, key in enumerate(keys) if key not in self._vectors]:
            self._vectors.update(zip((keys[index] for index in fresh), self._backend.embed(pixels[fresh]), strict=True))
        return np.stack([self._vectors[key] for key in keys])


def auroc(known: np.ndarray, unknown: np.ndarray) -> float:
    """The chance that a known object scores above an unknown one."""
    ordered = np.sort(unknown)
    below = np.searchsorted(ordered, known, "left") + np.searchsorted(ordered, known, "right")
    return float(below.mean() / 2 / len(unknown))


class Run:
    """Accuracies are per cent, top-1 with no threshold, as a mean over classes."""

    def __init__(self, protocol: Protocol, bundle: Bundle, backend: Backend, progress: Progress) -> None:
        self.protocol, self.bundle, self.backend, self.progress = protocol, bundle, Remembering(backend), progress
        self.peers = installed_peers()
        self.numbers = {name: number for number, name in enumerate(protocol.classes)}
        self.base = len(protocol.sessions[0])
        self.seen = np.cumsum([len(session) for session in protocol.sessions])
        upright, turned = [], []
        for name in progress(protocol.classes, "Embedding the test photos"):
            pixels, _ = bundle.preprocessing.read_all(protocol.test[name])
            upright.append(backend.embed(pixels))
            turned.append(backend.embed(np.ascontiguousarray(np.rot90(pixels, 1, (1, 2)))))
        self.truth = np.repeat(np.arange(len(upright)), [len(vectors) for vectors in upright])
        self.upright, self.turned = np.concatenate(upright), np.concatenate(turned)
        base = progress(protocol.sessions[0], "Embedding the base photos")
        self.base_vectors = [self._embed(protocol.train[name]) for name in base]

    def measure(self, shots: int, draws: int) -> dict[str, Any]:
        """Each figure's mean over the draws, with the standard deviation of the last session's accuracy."""
        heads, unknowns = defaultdict(list), []
        for seed in self.progress(range(draws), "Draws"):
            sessions = self.protocol.draw(shots, seed)
            ours, unknown = self._ours(sessions)
            unknowns.append(unknown)
            for name, figures in {"fbn": ours, **self._peers(sessions)}.items():
                heads[name].append(figures)
        return {
            "classes_by_session": self.seen.tolist(),
            "heads": {
                name: _mean(rows) | {"last_deviation": round(float(np.std([row["last"] for row in rows])), 2)}
                for name, rows in heads.items()
            },
            "unknowns": _mean(unknowns),
        }

    def _ours(self, sessions: list[dict[str, list[Path]]]) -> tuple[dict[str, Any], dict[str, float]]:
        with (
            tempfile.TemporaryDirectory() as folder,
            Recognizer(self.bundle, Path(folder, "g.db"), self.backend) as fbn,
        ):
            if not self.bundle.base:
                fbn.enroll_classes({name: self.protocol.train[name] for name in self.protocol.sessions[0]})
            decisions = [fbn.classify(self.upright)]
            for session in sessions:
                fbn.enroll_classes(session)
                decisions.append(fbn.classify(self.upright))
            figures = self._figures([self._firsts(each) for each in decisions], self._firsts(fbn.classify(self.turned)))
        return figures, self._unknowns(decisions[0], decisions[-1])

    def _peers(self, sessions: list[dict[str, list[Path]]]) -> dict[str, dict[str, Any]]:
        classes = self.base_vectors + [self._embed(paths) for session in sessions for paths in session.values()]
        return {
            name: self._figures(
                [head(classes[:seen], self.base, self.upright) for seen in self.seen],
                head(classes, self.base, self.turned),
            )
            for name, head in self.peers.items()
        }

    def _figures(self, answers: list[np.ndarray], turned: np.ndarray) -> dict[str, Any]:
        """From the class numbers given to the test photos after each session, and at the end when turned."""
        by_session = [self._by_class(given)[:seen].mean() for given, seen in zip(answers, self.seen, strict=True)]
        base, new = (part.mean() for part in np.split(self._by_class(answers[-1]), [self.base]))
        return {
            "sessions": by_session,
            "last": by_session[-1],
            "base": base,
            "new": new,
            "harmonic_mean": 2 * base * new / max(base + new, 1e-9),
            "drop": by_session[0] - by_session[-1],
            "turned": self._by_class(turned).mean(),
        }

    def _unknowns(self, before: list[Decision], after: list[Decision]) -> dict[str, float]:
        """Until they are enrolled, the new classes stand for unknown objects. Shares are of photos."""
        is_base = self.truth < self.base
        scores = np.array([decision.top[0].score for decision in before])
        admitted, kept = (np.array([each.label is not None for each in decisions]) for decisions in (before, after))
        confidences = np.array([decision.confidence for decision in after])
        return {
            "auroc": 100 * auroc(scores[is_base], scores[~is_base]),
            "unknown_admitted": 100 * admitted[~is_base].mean(),
            "known_kept": 100 * kept.mean(),
            "new_kept": 100 * kept[~is_base].mean(),
            "calibration_error": calibration_error(confidences, self._firsts(after) == self.truth),
        }

    def _embed(self, paths: list[Path]) -> np.ndarray:
        return self.backend.embed(self.bundle.preprocessing.read_all(paths)[0])

    def _firsts(self, decisions: list[Decision]) -> np.ndarray:
        return np.array([self.numbers[decision.top[0].label] for decision in decisions])

    def _by_class(self, answers: np.ndarray) -> np.ndarray:
        return 100 * np.bincount(self.truth, answers == self.truth) / np.bincount(self.truth)


def _mean(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.mean([row[key] for row in rows], 0).round(3).tolist() for key in rows[0]}
