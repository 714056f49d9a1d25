"""The server under 32 clients, against `predict` on a folder of the same photos."""

import http.client
import itertools
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

from PIL import Image

from fbn_benchmarks.field.client import Client
from fbn_benchmarks.field.service import Service, service
from fbn_benchmarks.latency.photos import SIZES, five_shots, save_jpegs
from fbn_runtime.cli.options import Device

CLIENTS = 32
TURNS = 3
FOLDER_IMAGES = 128
TOKEN = "benchmark"


class Load(NamedTuple):
    answered: int
    failed: int
    seconds: float


def throughput(device: Device, pictures: list[Image.Image], seconds: float) -> dict[str, float]:
    """A request holds one photo. The clients share the machine with the server, and `predict` starts warm."""
    figures = {}
    with device.open_recognizer() as fbn, service(device, "serve", "--port", "0", "--token", TOKEN) as server:
        fbn.enroll_classes({str(number): [picture] for number, picture in enumerate(pictures)})
        connect = connector(server)
        for size in ("VGA", "1080p"):
            folder = device.gallery.with_name(size)
            paths = save_jpegs(pictures, SIZES[size], folder)
            for number, path in zip(range(len(paths), FOLDER_IMAGES), itertools.cycle(paths)):
                shutil.copy(path, folder / f"{number}.jpg")
            photos = [path.read_bytes() for path in paths]
            direct, served = [], []
            for _ in range(TURNS):
                start, done = time.perf_counter(), 0
                while (spent := time.perf_counter() - start) < seconds / TURNS or not done:
                    done += len(fbn.predict(folder))
                direct.append(done / spent)
                load = _load(connect, photos, partial(time.sleep, seconds / TURNS))
                served.append(load.answered / load.seconds)
            figures[f"{size} photos/s, predict on a folder"] = median(direct)
            figures[f"{size} photos/s, served"] = median(served)
            figures[f"{size}, served as a share of predict"] = median(served) / median(direct)

        refused = []

        def enrol() -> None:
            for number, picture in enumerate(pictures):
                refused.append(connect().upload("/api/enroll", photos, name=f"served {number}").status != 200)
                fbn.enroll(f"direct {number}", five_shots(picture))

        load = _load(connect, photos, enrol)
    return figures | {
        f"requests during {2 * len(pictures)} enrolments, half from another process": load.answered + load.failed,
        "of those requests and enrolments failed": load.failed + sum(refused),
    }


def connector(server: Service) -> Callable[[], Client]:
    link = next(line for line in server.lines() if line.startswith("Serving")).split()[1]
    return partial(Client, urlsplit(link).port or 80, {"Authorization": f"Bearer {TOKEN}"})


def _load(connect: Callable[[], Client], photos: list[bytes], meanwhile: Callable[[], None]) -> Load:
    over = threading.Event()

    def ask(_: int) -> list[bool]:
        client, outcomes = connect(), []
        for photo in itertools.cycle(photos):
            try:
                reply = client.upload("/api/predict", [photo])
                outcomes.append(reply.status == 200 and "top" in reply.json()[0])
            except (OSError, http.client.HTTPException):
                outcomes.append(False)
                client = connect()
            if over.is_set():
                break
        return outcomes

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(ask, range(CLIENTS))
        try:
            meanwhile()
        finally:
            over.set()
        outcomes = list(itertools.chain(*clients))
    return Load(sum(outcomes), outcomes.count(False), time.perf_counter() - start)
