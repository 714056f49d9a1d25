"""Photos from many requests, decoded side by side and run through the network together."""

import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from fbn_runtime.data.inputs import Query
from fbn_runtime.errors import ImageError
from fbn_runtime.head.detections import Prediction
from fbn_runtime.preprocessing import usable_cores
from fbn_runtime.recognizer import Decoded, Recognizer
from fbn_runtime.server.budgets import Budget
from fbn_runtime.server.pictures import admitted

WAITING_VIEWS = 128  # photos or boxes that are decoded and not yet answered


class _Job(NamedTuple):
    image: Decoded
    keep: float | None
    answer: Future[Prediction]


class Batcher:
    """A batch is whatever came in while the last one ran, so a lone request waits for nothing."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._decoders = ThreadPoolExecutor(min(usable_cores(), 4))
        self._views = Budget(WAITING_VIEWS)
        self._decoded: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._network = threading.Thread(target=self._run, name="fbn-batches", daemon=True)

    def __enter__(self) -> "Batcher":
        self._network.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._decoded.put(None)
        self._network.join()

    def predict(self, read: Callable[[], Query], keep: float | None = None) -> Future[Prediction]:
        """`read` gives the photo's bytes and boxes, once a decoder is free."""
        answer: Future[Prediction] = Future()
        answer.set_running_or_notify_cancel()  # so that a client who leaves cannot cancel it under us
        self._decoders.submit(self._decode, read, keep, answer)
        return answer

    def _decode(self, read: Callable[[], Query], keep: float | None, answer: Future[Prediction]) -> None:
        try:
            query = read()
            self._views.take(views := max(len(query.objects), 1))
            answer.add_done_callback(lambda _: self._views.give(views))
            with admitted(query.image, None if query.objects else self._recognizer.bundle.preprocessing.size):
                self._decoded.put(_Job(self._recognizer.read(query), keep, answer))
        except ImageError as error:
            answer.set_result(Prediction(None, error=str(error)))
        except Exception as error:
            answer.set_exception(error)

    def _run(self) -> None:
        backend = self._recognizer.backend
        while True:
            waiting = [self._decoded.get()]
            while len(waiting) < backend.batch and not self._decoded.empty():
                waiting.append(self._decoded.get())
            for keep, jobs in itertools.groupby(filter(None, waiting), lambda job: job.keep):
                self._answer(list(jobs), keep)
            if waiting[-1] is None:
                return

    def _answer(self, jobs: list[_Job], keep: float | None) -> None:
        try:
            predictions = self._recognizer.detect(self._recognizer.find(job.image for job in jobs), keep)
        except Exception as error:  # these requests fail, and the next may not
            for job in jobs:
                job.answer.set_exception(error)
            return
        for job, prediction in zip(jobs, predictions, strict=True):
            job.answer.set_result(prediction)
