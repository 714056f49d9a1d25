"""Every change is whole or absent, whatever happens to the process or the disk."""

import itertools
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fbn_runtime import FbnError, Recognizer
from tests.bundles import BASE, make_bundle, photo, photos


def start(function, *arguments):
    """Call a function of this module in a new process, with one thread so that it may fork."""
    program = f"from tests.runtime.test_durability import *; {function.__name__}(*{list(map(str, arguments))})"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    return subprocess.Popen([sys.executable, "-c", program], cwd=root, env=environment, stdout=subprocess.PIPE)


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return json.loads(output or "null")


def enrolled(gallery):
    return {info.name: info.shots for info in gallery.classes() if not info.base}


STATES = [{}, {"a": 3, "b": 2}, {"b": 5}, {"c": 5}]


def change_for_ever(fbn, shots, report):
    steps = [
        lambda: fbn.enroll_classes({"a": shots[:3], "b": shots[3:]}),
        lambda: fbn.gallery.rename("a", "b", merge=True),
        lambda: fbn.gallery.rename("b", "c"),
        lambda: (fbn.gallery.remove("c"), fbn.gallery.undo(), fbn.gallery.remove("c")),
    ]
    for step in itertools.islice(itertools.cycle(steps), STATES.index(enrolled(fbn.gallery)), None):
        os.write(report, b".")
        step()


def kill_repeatedly(gallery, times):
    fbn, shots, chance = Recognizer(make_bundle(), gallery, "cpu"), photos("pike", 5), random.Random(0)
    states, interrupted = set(), 0
    for _ in range(int(times)):
        fbn.gallery.close()  # a connection must not cross a fork
        ready, report = os.pipe()
        if not (child := os.fork()):
            try:
                change_for_ever(fbn, shots, report)
            finally:
                os._exit(1)
        os.close(report)
        for _ in range(chance.randint(1, 2)):
            os.read(ready, 1)
        time.sleep(chance.uniform(0, 0.015))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        os.close(ready)

        interrupted += Path(f"{gallery}-journal").exists()
        fbn.gallery.verify()
        states.add(STATES.index(state := enrolled(fbn.gallery)))
        assert fbn.predict(shots[0])[0].top[0].label in (state or BASE)
    print(json.dumps({"states": len(states), "interrupted": interrupted}))


def test_a_kill_at_any_moment_leaves_a_whole_gallery(gallery):
    seen = finish(start(kill_repeatedly, gallery, 200))
    assert seen["states"] == len(STATES) and seen["interrupted"] > 0


def fill_the_disk(gallery):
    """The kernel refuses to let a file grow past the limit, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    fbn, path = Recognizer(make_bundle(), gallery, "cpu"), Path(gallery)
    fbn.enroll("pike", photos("pike", 3))
    before = path.read_bytes()
    large = [photo("perch", number, (448, 448)) for number in range(20)]
    # Ten outgrow SQLite's cache, so that it has begun to write the file. Twenty outgrow the spool's memory.
    for room, shots in ((500_000, large), (500_000, large[:10]), (30_000, photos("perch", 30)), (0, large[:1])):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + room,) * 2)
        with pytest.raises(FbnError, match="Nothing was changed"):
            fbn.enroll("perch", shots)
        assert path.read_bytes() == before and not Path(f"{gallery}-journal").exists()  # before any reader mends it
        assert enrolled(fbn.gallery) == {"pike": 3}

    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # no room even for a new model's vectors
    assert Recognizer(make_bundle(seed=1), gallery, "cpu").predict(photos("pike", 1))[0].top[0].label == "pike"


def test_a_full_disk_changes_nothing_and_still_predicts(gallery):
    finish(start(fill_the_disk, gallery))


def write_classes(model, gallery, writer):
    fbn = Recognizer(model, gallery, "cpu")
    for number in range(10):
        fbn.enroll_classes({f"{writer} {number}": photos(f"{writer} {number}", 3), "all": photos(writer, 1, number)})


def test_writers_and_a_reader_at_once(fbn, gallery, tmp_path):
    fbn.bundle.save(model := tmp_path / "model.fbn")
    writers = [start(write_classes, model, gallery, writer) for writer in "abc"]
    while any(writer.poll() is None for writer in writers):
        state = enrolled(fbn.gallery)
        assert state.pop("all", 0) == len(state) and set(state.values()) <= {3}
        assert fbn.predict(photos("cod", 1))[0].top
        time.sleep(0.01)
    for writer in writers:
        finish(writer)
    assert len(enrolled(fbn.gallery)) == 31
    queries = photos("a 9", 1) + photos("c 0", 1)
    assert fbn.predict(queries) == Recognizer(model, gallery, "cpu").predict(queries)
    assert [prediction.top[0].label for prediction in fbn.predict(queries)] == ["a 9", "c 0"]
