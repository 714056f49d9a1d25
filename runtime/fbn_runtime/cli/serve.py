"""`fbn-edge serve`."""

import sys
from functools import partial
from pathlib import Path

import click

from fbn_runtime.cli.options import Device, device_command
from fbn_runtime.cli.watch import prepare_source, print_event, until_stopped, watch_options
from fbn_runtime.console import echo
from fbn_runtime.data.boxes import Box
from fbn_runtime.live.frames import Feed
from fbn_runtime.live.lookout import Lookout
from fbn_runtime.live.sightings import Sightings
from fbn_runtime.live.watcher import Watcher


@device_command("serve")
@click.argument("words", nargs=-1, metavar="[SOURCE]", envvar="FBN_SOURCE")
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets a phone in, with a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free one.")
@click.option("--token", envvar="FBN_TOKEN", show_envvar=True, help="Made for you if the address needs one.")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="A further name that the server goes by.")
@watch_options
def serve(
    device: Device,
    words: tuple[str, ...],
    host: str,
    port: int,
    token: str | None,
    names: tuple[str, ...],
    camera_mode: str | None,
    steady: int,
    unknowns: Path | None,
    unknowns_mb: float,
    keep: float | None,
    crop: Box | None,
) -> None:
    """Serve a page to teach from, and a JSON API.

    With a SOURCE, or FBN_SOURCE, it also does what `watch` does, and the page shows the camera. --crop is for
    the camera's frames alone.
    """
    from fbn_runtime.server.app import create_app
    from fbn_runtime.server.listener import Listener, qr_code

    camera = prepare_source(words, camera_mode) if words else None
    with until_stopped(), Listener(host, port, token, names) as listener, device.open_recognizer(keep) as recognizer:
        device.note_absent_gallery()
        sightings = Sightings(unknowns, recognizer, unknowns_mb) if unknowns else None
        lookout = None
        if camera:
            open_feed = partial(Feed, camera, recognizer.bundle.preprocessing, crop, paced=True)
            lookout = Lookout(Watcher(recognizer, steady, sightings), open_feed, print_event)
        app = create_app(recognizer, listener.access, sightings, lookout)
        links = listener.links()
        echo(f"Serving {' and '.join(links)}", err=True)
        if listener.made_token:
            echo(f"The token is {listener.access.token} until the next start. FBN_TOKEN sets a lasting one.", err=True)
        if listener.is_loopback:
            echo("Only this machine can reach it. For a phone, add --host 0.0.0.0.", err=True)
        elif sys.stderr.isatty():
            echo(qr_code(links[0]), err=True)
        listener.serve(app)
