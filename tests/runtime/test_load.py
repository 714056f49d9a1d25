"""Clients that idle, stall or send much. `fbn-bench field --only uploads` measures what the limits add up to."""

import asyncio
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from PIL import Image

from fbn_benchmarks.field.client import Client
from fbn_runtime.data.images import memory_for
from fbn_runtime.server import budgets, connections, pictures
from tests.bundles import encoded
from tests.runtime.cameras import wait_until
from tests.runtime.servers import pngs, serving
from tests.runtime.test_images import png

HEAD = b"POST /api/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=x\r\n"
UPLOAD = (
    HEAD + b'Content-Length: 900000\r\n\r\n--x\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n'
)


@pytest.fixture
def api(fbn):
    with serving(fbn) as listener:
        yield Client(listener.port)


@pytest.fixture
def connect(api):
    with ExitStack() as stack:

        def open_one(start=b""):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", api.port), 10))
            client.sendall(start)
            return client

        yield open_one


def is_closed(client):
    client.setblocking(False)
    with suppress(BlockingIOError):
        with suppress(ConnectionError):
            while client.recv(2**16):
                pass
        return True
    return False


def test_idle_stalled_and_trickling_clients_are_dropped_quietly(connect, monkeypatch, capfd):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.1)
    refused = HEAD + b"Origin: null\r\nContent-Length: 900000\r\n\r\n"
    silent, trickling = [connect(), connect(HEAD), connect(UPLOAD)], [connect(each) for each in (HEAD, UPLOAD, refused)]

    def trickle():
        for client in trickling:
            with suppress(OSError):
                client.send(b"a")
        return all(map(is_closed, silent + trickling))

    wait_until(trickle)
    assert not capfd.readouterr().err


def test_a_client_that_waits_for_us_is_kept(api, fbn, monkeypatch):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.2)
    embed = fbn.backend.embed
    monkeypatch.setattr(fbn.backend, "embed", lambda pixels: time.sleep(0.7) or embed(pixels))
    assert api.upload("/api/predict", pngs("cod", 1)).json()[0]["label"] == "cod"


@pytest.mark.parametrize("start", [b"", UPLOAD], ids=["idle", "stalled"])
def test_a_flood_is_bounded_and_locks_no_one_out(api, connect, monkeypatch, capfd, start):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 20)
    flood = [connect(start) for _ in range(60)]
    wait_until(lambda: sum(map(is_closed, flood)) >= 40)
    assert api.upload("/api/predict", pngs("cod", 1)).json()[0]["label"] == "cod"
    assert not capfd.readouterr().err


def test_a_flood_does_not_end_an_upload(connect, monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 5)
    monkeypatch.setattr(connections, "UPLOAD_GRACE", 60)
    upload = connect(UPLOAD.replace(b"Host:", b"Expect: 100-continue\r\nHost:"))
    assert b"100 Continue" in upload.recv(99)
    flood = [connect() for _ in range(20)]
    wait_until(lambda: sum(map(is_closed, flood)) >= 16)
    assert not is_closed(upload)


def test_endless_heads_are_cut_off(connect, monkeypatch):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 600)
    starts = [
        HEAD + b"a: " + b"a" * 70_000,
        HEAD + b"a: a\r\n" * 200,
        b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n" * 99,
    ]
    clients = list(map(connect, starts))
    wait_until(lambda: all(map(is_closed, clients)))


def test_a_phones_64_megapixels_are_taken_and_what_is_too_large_is_skipped(api):
    phone = encoded(Image.linear_gradient("L").resize((9248, 6936), Image.Resampling.NEAREST), "JPEG")
    uploads = [png(9000, 9000, 8, 0), phone, png(7990, 7990, 16, 0), png(1, 10**7, 8, 0), *pngs("pike", 1)]
    reasons = [each.get("error") for each in api.upload("/api/predict", uploads).json()]
    assert "65 megapixels" in reasons[0] and "MB to decode" in reasons[2] and "a side" in reasons[3]
    report = api.upload("/api/enroll", uploads, name="pike").json()
    assert [each["reason"] for each in report["skipped"]] == list(filter(None, reasons))
    assert report["taken"] == ["image 2", "image 5"]


def test_a_progressive_jpeg_costs_its_whole_size_even_when_drafted():
    def cost(**options):
        small = encoded(Image.new("RGB", (16, 16)), "JPEG", **options)
        return memory_for(small.replace(struct.pack(">BHH", 8, 16, 16), struct.pack(">BHH", 8, 8000, 8000)), 224)[1]

    assert cost() < 10**7 and cost(progressive=True, subsampling=0) > 6 * 8000**2


def test_predictions_and_enrolments_share_one_budget(api, monkeypatch):
    images, inside, seen, load = pngs("pike", 4), [], [], Image.Image.resize
    monkeypatch.setattr(pictures, "_DECODING", budgets.Budget(memory_for(images[0])[1]))

    def watched(image, *arguments, **options):
        if image.format == "PNG":
            inside.append(image)
            time.sleep(0.02)
            seen.append(len(inside))
            inside.pop()
        return load(image, *arguments, **options)

    monkeypatch.setattr(Image.Image, "resize", watched)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(Client(api.port).upload, "/api/enroll", images, name="pike", dry_run="true")
        assert api.upload("/api/predict", images).status == other.result().status == 200
    assert seen == [1] * 8


def test_one_large_body_is_read_at_a_time_and_small_ones_pass_it():
    async def run():
        bodies, large = budgets.Bodies(), budgets.SHARED_BYTES
        async with bodies.account() as second, bodies.account() as small:
            async with bodies.account() as first:
                await first(large)
                waiting = asyncio.create_task(second(large))
                await small(budgets.SMALL_BYTES)
                await asyncio.sleep(0)
                assert not waiting.done()
            await waiting

    asyncio.run(asyncio.wait_for(run(), 10))
