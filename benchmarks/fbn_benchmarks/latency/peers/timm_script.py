"""The torch and timm script that labels one photo.

`timm_script.py NAME SIZE PROTOTYPES.npz PHOTO` prints its label. Before that, the same command with all the
photos makes PROTOTYPES.npz, with a class for each.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image


def main(name: str, size: str, store: str, *photos: str) -> None:
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    if set_input_size := getattr(model, "set_input_size", None):
        set_input_size((int(size), int(size)))
    config = timm.data.resolve_model_data_config(model)
    config.update(input_size=(3, int(size), int(size)), crop_pct=1.0, crop_mode="squash")
    transform = timm.data.create_transform(**config)
    with torch.inference_mode():
        batch = torch.stack([transform(Image.open(photo).convert("RGB")) for photo in photos])
        embeddings = torch.nn.functional.normalize(model(batch)).numpy()
    if Path(store).exists():
        classes = np.load(store)
        print(classes["names"][np.argmax(classes["prototypes"] @ embeddings[0])])
    else:
        np.savez(store, names=[Path(photo).stem for photo in photos], prototypes=embeddings)


if __name__ == "__main__":
    main(*sys.argv[1:])
