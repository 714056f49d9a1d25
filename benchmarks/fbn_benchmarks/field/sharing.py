"""What `pack` and `import` cost."""

from dataclasses import replace
from timeit import timeit

import numpy as np
from PIL import Image

from fbn_runtime.cli.options import Device
from fbn_runtime.gallery.photos import encode, shrink
from fbn_runtime.packs import import_packs, write_pack

CLASSES, SHOTS = 10, 5


def pack_and_import(device: Device, pictures: list[Image.Image]) -> dict[str, float]:
    """With the model loaded already."""
    copies = [np.asarray(shrink(picture)) for picture in pictures]
    shots = (encode(Image.fromarray(np.roll(copies[n % len(copies)], n, 1))) for n in range(CLASSES * SHOTS))
    gallery, pack = device.open_gallery(), device.gallery.with_name("all.pack")
    gallery.add(((f"class {number // SHOTS}", shot, None) for number, shot in enumerate(shots)), "fill")
    with replace(device, gallery=device.gallery.with_name("other.db")).open_recognizer() as other:
        return {
            f"s to pack {CLASSES} classes of {SHOTS} shots": timeit(lambda: write_pack(gallery, pack), number=1),
            "s to import them": timeit(lambda: import_packs(other, [pack]), number=1),
            "s to import them again": timeit(lambda: import_packs(other, [pack]), number=1),
            "MB in the pack": pack.stat().st_size / 1e6,
        }
