import io
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image

from fbn_benchmarks.field.camera import LoopbackCamera
from fbn_benchmarks.field.client import Client
from fbn_runtime import Recognizer
from fbn_runtime.data.inputs import Query
from fbn_runtime.live.frames import Feed
from fbn_runtime.live.lookout import Lookout
from fbn_runtime.live.sources import Source
from fbn_runtime.live.watcher import Watcher
from fbn_runtime.server import guard
from fbn_runtime.server.batcher import Batcher
from fbn_runtime.server.listener import qr_code
from tests.bundles import encoded, photo, photos
from tests.runtime.cameras import scene, service, wait_until, write_video
from tests.runtime.servers import pngs, serving


@pytest.fixture
def api(fbn):
    with serving(fbn) as listener:
        yield Client(listener.port)


def test_the_api_does_what_the_commands_do(api, fbn):
    name = "../a/<b> é"
    rehearsal = api.upload("/api/enroll", [*pngs("pike", 4), b"notes"], name=name, dry_run="true").json()
    assert api.get("/api/status").json()["undo"] is None
    report = api.upload("/api/enroll", [*pngs("pike", 4), b"notes"], name=name).json()
    assert report == rehearsal | {"change": 1} and rehearsal["change"] is None
    assert report["notices"] == fbn.enroll("x", pngs("pike", 4), dry_run=True).notices != []
    assert rehearsal["shots"] == 4 and rehearsal["skipped"][0]["source"] == "image 5"

    queries = [*pngs("pike", 1), b"", *pngs("tench", 1)]
    expected = [each.as_json() | {"path": f"{number}.jpg"} for number, each in enumerate(fbn.predict(queries))]
    assert api.upload("/api/predict", queries).json() == expected and expected[0]["label"] == name

    (shot, *_) = next(each for each in api.get("/api/classes").json() if each["name"] == name)["photos"]
    assert Image.open(io.BytesIO(api.get(f"/api/photos/{shot}").body)).size == (40, 32)
    assert "--merge" in api.post("/api/rename", old=name, new="cod").json()["error"]
    api.post("/api/rename", old=name, new="pike")
    api.post("/api/remove", name="pike", shots=[shot])
    assert len(fbn.gallery.shots("pike")) == 3
    assert api.get(f"/api/photos/{shot}").status == 404
    api.post("/api/remove", name="pike")
    assert api.post("/api/undo").json() == {"undone": "remove 'pike'"}


def test_one_persons_undo_does_not_take_anothers_change(api, fbn):
    mine = api.post("/api/remove", name="cod").json()["change"]
    theirs = api.upload("/api/enroll", pngs("pike", 2), name="pike").json()
    assert "come since: enrol 'pike'" in api.post("/api/undo", change=mine).json()["error"]
    api.post("/api/undo", change=theirs["change"])
    assert api.get(f"/api/photos/{theirs['ids'][0]}").status == 404
    assert api.get("/api/history").json() == {
        "changes": [{"number": mine, "summary": "remove 'cod'"}],
        "undone": [{"number": theirs["change"], "summary": "enrol 'pike'"}],
    }
    assert api.post("/api/redo").json()["changed"] and len(fbn.gallery.shots("pike")) == 2


def test_not_this_is_asked_for_by_a_field_of_its_own(api):
    assert api.upload("/api/enroll", pngs("weed", 3), unknown="true").json()["name"] is None
    shared = api.upload("/api/enroll", pngs("weed", 1), name="weed").json()["shared"]
    assert shared == [{"source": "image 1", "other": None}]
    first, *rest = api.get("/api/not-this").json()["photos"]
    assert api.post("/api/remove").status == api.post("/api/remove", name="weed", unknown=True).status == 422
    api.post("/api/remove", unknown=True, shots=[first])
    assert api.get("/api/not-this").json()["photos"] == rest and len(rest) == 2


def test_boxes_and_keep_are_used(api, fbn):
    pair = encoded(Image.fromarray(np.hstack([photo("cod", 1), photo("pike", 0)])), "PNG")
    left, right = "0,0,40,32", "40,0,80,32"

    def labels(**fields):
        (answer,) = api.upload("/api/predict", [pair], box=[right, left], **fields).json()
        assert [each["box"] for each in answer["objects"]] == [[40, 0, 80, 32], [0, 0, 40, 32]]
        return [each["label"] for each in answer["objects"]]

    assert labels() == [None, "cod"] and None not in labels(keep="1")
    assert api.upload("/api/enroll", [pair], name="pike", box=right).json()["shots"] == 1
    assert labels() == ["pike", "cod"]
    assert "no area inside" in api.upload("/api/predict", [pair], box="90,0,99,9").json()[0]["error"]


def test_bad_requests_get_one_line_and_change_nothing(api, gallery):
    bomb = encoded(Image.new("1", (9000, 9000)), "PNG")
    for reply, status, words in [
        (api.upload("/api/enroll", [b"notes"], name="a"), 400, "no usable image"),
        (api.upload("/api/enroll", pngs("pike", 1), name="a\tb"), 400, "cannot name a class"),
        (api.upload("/api/enroll", pngs("pike", 1), name="a" * 201), 422, "200"),
        (api.upload("/api/enroll", pngs("pike", 1)), 422, "name"),
        (api.upload("/api/enroll", [bomb], name="a"), 400, "65 megapixels"),
        (api.upload("/api/predict", [b""] * 101), 413, "limit is 100"),
        (api.upload("/api/predict", pngs("cod", 1), boxes="0,0,9,9"), 422, "boxes"),
        (api.upload("/api/predict", pngs("cod", 1), box="9,0,0,9"), 422, "no box"),
        (api.upload("/api/predict", pngs("cod", 1), box="0,0,inf,9"), 422, "no box"),
        (api.upload("/api/predict", pngs("cod", 1), keep="0"), 422, "keep"),
        (api.upload("/api/predict", pngs("cod", 1), keep="nan"), 422, "keep"),
        (api.upload("/api/predict", [b""] * 100, box=["0,0,9,9"] * 4), 413, "limit is 300"),
        (api.upload("/api/enroll", pngs("pike", 1), name="a", dryrun="true"), 422, "dryrun"),
        (api.upload("/api/enroll", pngs("pike", 1), name="a", box=["0,0,9,9"] * 2), 422, "box"),
        (api.upload("/api/enroll?dry_run=true", pngs("pike", 1), name="a"), 422, "dry_run"),
        (api.post("/api/undo", steps=2), 422, "steps"),
        (api.send("POST", "/api/predict", b"raw", "image/jpeg"), 422, "images"),
        (api.send("POST", "/api/predict", b"--x\r\nbroken", "multipart/form-data; boundary=y"), 400, ""),
        (api.send("POST", "/api/rename", b"{", "application/json"), 422, "JSON"),
        (api.post("/api/rename", old="cod", new="\ud800"), 422, "new"),
        (api.post("/api/remove", name="cod", shot="abcd"), 422, "shot"),
        (api.post("/api/remove", name="cod", shots=[]), 422, "shots"),
        (api.post("/api/remove", name="codd"), 400, "Did you mean"),
        (api.post("/api/undo"), 400, "nothing to undo"),
        (api.get("/api/photos/0"), 404, "no shot"),
        (api.get("/page/../app.py"), 404, ""),
    ]:
        assert reply.status == status and words in reply.json()["error"], reply
    assert not gallery.exists()
    gallery.write_text("notes" * 99)
    assert api.upload("/api/predict", pngs("cod", 1)).status == 503
    gallery.unlink()
    assert api.upload("/api/predict", pngs("cod", 1)).status == 200


def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_so(api, monkeypatch):
    assert Client(api.port, {"Content-Length": str(129 * 10**6)}).send("POST", "/api/predict").status == 413
    monkeypatch.setattr(guard, "UPLOAD_BYTES", 5000)
    chunks = [b'--x\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n', bytes(6000)]
    assert api.send("POST", "/api/predict", iter(chunks), "multipart/form-data; boundary=x").status == 413


def test_other_pages_and_other_names_are_refused(api, fbn):
    own = f"127.0.0.1:{api.port}"
    for headers in [
        {"Host": "rebound.example"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "localhost.example"},
        {"Host": "192.0.2.1"},
        {"Host": "[::1"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ]:
        assert Client(api.port, headers).post("/api/remove", name="cod").status == 403, headers
        assert Client(api.port, headers).get("/api/classes").status == 403, headers
    assert fbn.gallery.last_change() is None
    for headers in [{"Origin": f"http://{own}"}, {"Host": "LocalHost:9"}, {"Host": "[::1]:9"}]:
        assert Client(api.port, headers).get("/api/classes").status == 200, headers
    assert "frame-ancestors 'none'" in api.get("/").headers["content-security-policy"]


@pytest.mark.parametrize(
    "options",
    [{"host": "0.0.0.0"}, {"names": ["Reef.example"]}, {"token": "chosen"}],
    ids=["any-address", "behind-a-proxy", "by-choice"],
)
def test_a_token_guards_every_route_that_holds_data(fbn, options):
    with serving(fbn, **options) as listener:
        token = listener.access.token
        assert len(token) >= 22 or token == options["token"]
        assert (token in listener.links()[0]) == ("token" not in options) and "█" in qr_code(listener.links()[0])
        owner = {"Authorization": f"Bearer {token}"}
        schema = Client(listener.port, owner).get("/openapi.json").json()
        assert schema["security"] and len(schema["paths"]) > 8
        for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {token}é"}):
            stranger = Client(listener.port, headers)
            for path, methods in schema["paths"].items():
                for method in methods:
                    assert stranger.send(method.upper(), path).status == (200 if path == "/health" else 401)
        for host, status in {"192.0.2.1": 200, "reef.example": 200 if "names" in options else 403}.items():
            assert Client(listener.port, owner | {"Host": host}).get("/api/classes").status == status


def test_openapi_describes_the_answers_and_no_page_comes_from_elsewhere(api):
    schema = api.get("/openapi.json").json()
    assert "128 MB" in schema["info"]["description"]
    assert set(schema["components"]["schemas"]["Prediction"]["required"]) == {"path", "label", "confidence", "top"}
    assert api.get("/docs").status == api.get("/redoc").status == 404


def test_requests_that_come_during_a_batch_make_the_next_one(fbn, monkeypatch):
    sizes, embed, go_on = [], fbn.backend.embed, threading.Event()
    images = [image for kind in ("cod", "eel", "ling") for image in pngs(kind, 3)]
    expected = [each.top[0].label for each in fbn.predict(images)]

    def held(pixels):
        sizes.append(len(pixels))
        go_on.wait()
        return embed(pixels)

    monkeypatch.setattr(fbn.backend, "embed", held)
    with Batcher(fbn) as batcher:
        answers = [batcher.predict(partial(Query, images[0]))]
        wait_until(lambda: sizes)
        answers += [batcher.predict(partial(Query, image)) for image in images[1:]]
        wait_until(lambda: batcher._decoded.qsize() == 8)
        go_on.set()
        assert [answer.result().top[0].label for answer in answers] == expected
    assert sizes == [1, 8]


def test_32_clients_get_their_own_answers_while_others_enrol(api, bundle, gallery):
    kinds, done = bundle.base_classes, threading.Event()

    def ask(number):
        client, kind, labels = Client(api.port), kinds[number % len(kinds)], set()
        images = pngs(kind, 1)
        while not (labels and done.is_set()):
            labels.add(client.upload("/api/predict", images).json()[0]["top"][0]["label"])
        return labels == {kind}

    with ThreadPoolExecutor(32) as pool, Recognizer(bundle, gallery, "cpu") as other:
        clients = pool.map(ask, range(32))
        try:
            for kind in ("pike", "perch"):
                assert api.upload("/api/enroll", pngs(kind, 3), name=kind).status == 200
                other.enroll(kind, photos(kind, 2, 3))
        finally:
            done.set()
        assert all(clients)
    assert api.upload("/api/predict", pngs("perch", 1)).json()[0]["label"] == "perch"


@pytest.mark.parametrize("is_video", [True, False], ids=["a-video-ends", "a-camera-is-absent"])
def test_the_server_outlives_its_source(fbn, tmp_path, is_video):
    text = str(write_video(tmp_path / "a.avi", [photo("cod", 1)] * 6)) if is_video else "/dev/video9999"
    lookout = Lookout(
        Watcher(fbn), partial(Feed, Source.parse(text), fbn.bundle.preprocessing, paced=True), lambda event: None
    )
    with serving(fbn, lookout=lookout) as listener:
        api = Client(listener.port)
        wait_until(lambda: lookout.has_ended or lookout.problem)
        live = api.get("/api/live").json()
        if is_video:
            assert (live["state"], live["seen"]["label"], api.get("/api/live/frame").status) == ("ended", "cod", 200)
        else:
            assert live["state"] == "waiting" and "plugged in" in live["problem"]
            assert api.get("/api/live/frame").status == 503


def test_the_command_serves_watches_and_ends_on_sigterm(edge):
    with (
        LoopbackCamera(scene("pike"), password="hunter2") as camera,
        service("serve", "--port", 0, camera.url, "--unknowns", "unknown") as server,
    ):
        api = Client(int(re.search(r"http://127\.0\.0\.1:(\d+)/$", server.notice("Serving"))[1]))
        assert server.event()["label"] is None
        (group,) = wait_until(lambda: api.get("/api/unknowns").json())
        api.post("/api/unknowns/name", name="pike", ids=[each["id"] for each in group["sightings"]])
        assert server.event()["label"] == "pike"
        live = api.get("/api/live").json()
        code, output = server.stop()
    assert live["seen"]["label"] == "pike" and "hunter2" not in output + json.dumps(live)
    assert code == 0 and "Traceback" not in output


def test_a_taken_port_and_an_unusable_token_get_one_line(edge):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in edge("serve", "--port", taken.getsockname()[1], code=1).stderr
    assert "no spaces" in edge("serve", "--token", "a b", code=1).stderr
