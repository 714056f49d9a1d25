import os

import pytest

from fbn_runtime.data.folders import class_folders, find_images, require_images
from fbn_runtime.data.inputs import each_image
from fbn_runtime.errors import FbnError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root):
    return [path.relative_to(root).as_posix() for path in find_images([root])]


def test_every_photo_is_found_in_natural_order(tmp_path):
    names = ["2.jpeg", "10.heic", "a/1.png", "A.JPG", "b/1.png", "b/c/deep one.webp", "金鱼.jpg"]
    touch(tmp_path, *reversed(names))
    assert found(tmp_path) == names


def test_clutter_is_passed_over_quietly(tmp_path, caplog):
    clutter = [".DS_Store", "._A.JPG", "Thumbs.db", "A.JPG.xmp", "A.AAE", ".trash/1.jpg", "@eaDir/A.JPG/thumb.jpg"]
    touch(tmp_path, "cod/A.JPG", "eel/1.jpg", "__MACOSX/cod/._A.JPG", *clutter, *(f"cod/{name}" for name in clutter))
    (tmp_path / "cod/up").symlink_to(tmp_path)
    (tmp_path / "cod/self").symlink_to(tmp_path / "cod/self")
    os.mkfifo(tmp_path / "cod/pipe.jpg")
    assert class_folders(tmp_path) == {"cod": [tmp_path / "cod/A.JPG"], "eel": [tmp_path / "eel/1.jpg"]}
    assert not caplog.text


def test_links_to_other_folders_are_followed_once(tmp_path):
    touch(tmp_path, "a/1.jpg", "b/2.jpg")
    (tmp_path / "a/to_b").symlink_to(tmp_path / "b")
    (tmp_path / "b/to_a").symlink_to(tmp_path / "a")
    assert found(tmp_path / "a") == ["1.jpg", "to_b/2.jpg"]


@pytest.mark.parametrize("above", ["", "train/"])
def test_classes_have_one_order(tmp_path, above):
    touch(tmp_path, *(f"{above}{name}/1.jpg" for name in ("Zebra", "10", "apple", "2", "1")))
    assert list(class_folders(tmp_path)) == ["1", "2", "10", "apple", "Zebra"]


def test_splits_are_told_from_a_class_of_trains(tmp_path):
    touch(tmp_path, "split/Train/cod/1.jpg", "split/Train/cover.jpg", "split/test/cod/2.jpg")
    touch(tmp_path, "plain/train/1.jpg", "plain/test/1.jpg")
    assert class_folders(tmp_path / "split", "test") == {"cod": [tmp_path / "split/test/cod/2.jpg"]}
    assert list(class_folders(tmp_path / "plain")) == ["test", "train"]


def test_two_spellings_of_a_folder_are_one_class(tmp_path):
    touch(tmp_path, "caf\u00e9/1.jpg", "cafe\u0301/2.jpg")
    assert {name: len(paths) for name, paths in class_folders(tmp_path).items()} == {"caf\u00e9": 2}


def test_what_is_in_no_class_is_named(tmp_path, caplog):
    touch(tmp_path, "cod/1.jpg", "stray.jpg", "eel/notes.txt")
    assert list(class_folders(tmp_path)) == ["cod"]
    assert "stray.jpg" in caplog.text and "eel" in caplog.text
    with pytest.raises(FbnError, match="no sub-folder with images"):
        class_folders(tmp_path / "cod")


def test_clips_among_photos_are_named_once(tmp_path, caplog):
    touch(tmp_path, "cod/1.jpg", "cod/2.AVI", "eel/3.jpg", "eel/4.mp4", "only/5.MOV")
    for read in (class_folders, lambda root: list(require_images([root])), lambda root: list(each_image(root))):
        caplog.clear()
        assert len(read(tmp_path)) == 2
        assert caplog.text.count("fbn-edge watch") == 1 and f"3 videos, such as {tmp_path}/cod/2.AVI" in caplog.text
    with pytest.raises(FbnError, match="no images"):
        require_images([tmp_path / "only"])
    assert "5.MOV" in caplog.text
