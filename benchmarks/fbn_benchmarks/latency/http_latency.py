"""One client's upload to `fbn-edge serve`, against FastAPI around OpenCV and ONNX Runtime."""

from functools import partial
from urllib.parse import urlsplit

from fbn_benchmarks.field.client import Client
from fbn_benchmarks.field.service import running
from fbn_benchmarks.latency.processes import Command
from fbn_benchmarks.latency.race import Contender, Race, Row
from fbn_benchmarks.latency.workbench import Workbench


def rows(bench: Workbench) -> list[Row]:
    return [Row("HTTP, 1080p JPEG to label", partial(_race, bench))]


def _race(bench: Workbench) -> Race:
    def contender(name: str, command: Command, target: float | None = None) -> Contender:
        server = bench.servers.enter_context(running(command))
        port = urlsplit(next(line for line in server.lines() if line.startswith("Serving")).split()[1]).port or 80

        def label(photo: bytes) -> str:  # on a new connection, since an idle one is dropped during a slow peer's turn
            return Client(port).upload("/api/predict", [photo]).json()[0]["top"][0]["label"]

        return Contender(name, label, target)

    ours = contender("fbn-edge serve", bench.fbn_edge("serve", "--port", "0"))
    peer = contender("FastAPI + OpenCV + ONNX Runtime", bench.peer_script(), 1.5)
    return Race(ours, [peer], [path.read_bytes() for path in bench.jpegs("1080p")])
