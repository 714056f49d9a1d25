"""The README's commands run as they are typed, and the manual's commands and links are sound."""

import json
import re
import shlex
from importlib.metadata import entry_points, version
from pathlib import Path

import click
import cv2
import pytest
import timm
import torch
from click.testing import CliRunner
from PIL import Image

from fbn_benchmarks import drawn_fish
from fbn_benchmarks.drawn_fish import draw_folders
from fbn_training.recipe import Recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {script.name: script for script in entry_points(group="console_scripts") if script.name.startswith("fbn-")}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines() if line.startswith("fbn-")]
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    """To be quick, training is cut short, and timm's tiny transformer takes the place of the download."""
    create = timm.create_model

    def tiny(name, pretrained, **options):
        torch.manual_seed(0)
        return create("test_vit", **options, img_size=32, pretrained_cfg_overlay={"input_size": (3, 32, 32)})

    monkeypatch.setattr(timm, "create_model", tiny)
    monkeypatch.setattr(Recipe, "epochs_for", lambda *_: 12)
    monkeypatch.chdir(tmp_path)
    # The transformer is untrained and sees little but colour. So the water is all alike, and only the new fish is blue.
    monkeypatch.setattr(drawn_fish, "_water", lambda _: Image.new("RGB", (drawn_fish.CANVAS,) * 2))
    kinds = ["striped_red", "spotted_yellow"]
    draw_folders(Path("base"), kinds, 10, size=48)
    draw_folders(Path("labelled"), [*kinds, "new_fish"], 3, seed=1, size=48)
    (draw_folders(Path(), ["new_fish"], 5, seed=2, size=48) / "new_fish").rename("shots")
    Path("photos").symlink_to("labelled/new_fish")
    writer = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (48, 48))
    for photo in 3 * sorted(Path("photos").iterdir()):
        writer.write(cv2.imread(str(photo)))
    writer.release()

    def run(script, *arguments):
        result = CliRunner().invoke(SCRIPTS[script].load(), arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    typed = [words for words in commands(PAGES[0]) if words[:2] != ["fbn-edge", "serve"]]  # which never ends
    assert len(typed) >= 8
    printed = [run(*words) for words in typed]
    assert "\tnew_fish\t" in printed[typed.index(["fbn-edge", "predict", "./photos"])]
    for gallery in ("gallery.db", "other.db"):  # now with the other model
        answers = run("fbn-edge", "predict", "shots", "--json", "--gallery", gallery).splitlines()
        assert [json.loads(answer)["top"][0]["label"] for answer in answers].count("new_fish") >= 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_options_and_links_exist(page):
    for script, *words in commands(page):
        command = SCRIPTS[script].load()
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= options
    for path, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_changelogs_latest_release_is_this_version():
    assert re.search(r"^## (?!Unreleased)(\S+)", PAGES[1].read_text("utf-8"), re.MULTILINE)[1] == version("fbn")
