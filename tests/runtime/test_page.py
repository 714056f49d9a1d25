"""The page, driven in headless Chromium as its owner would drive it."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from fbn_benchmarks.field.camera import LoopbackCamera
from fbn_runtime import NOT_THIS
from fbn_runtime.live.frames import Feed
from fbn_runtime.live.lookout import Lookout
from fbn_runtime.live.sightings import Sightings
from fbn_runtime.live.sources import Source
from fbn_runtime.live.watcher import Watcher
from tests.bundles import photos
from tests.runtime.browsing import chromium, files, visit
from tests.runtime.cameras import keep_each, scene
from tests.runtime.servers import pngs, serving

PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}
HOSTILE = "<img src=x onerror=alert(1)>" + "W" * 60


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def fits(page):
    return page.evaluate("() => document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_on_a_phone_teach_try_rename_remove_and_undo(browser, fbn):
    with serving(fbn) as listener, visit(browser, listener.links()[0], **PHONE) as page:
        press(page, "Teach")
        page.set_input_files("#teach input[capture]", files(pngs("tench", 1)))
        page.set_input_files("#teach input[multiple]", files([*pngs("pike", 4), b"notes"]))
        page.locator("#staged button").first.click()
        page.get_by_label("Class name").fill(HOSTILE)
        press(page, "Enrol 5 photos")
        expect(page.locator("#report")).to_contain_text(f"{HOSTILE}: 4 shots taken")
        expect(page.locator("#report li")).to_contain_text("Skipped: it is not an image")
        expect(page.locator("#report .notice").first).to_contain_text("lean to unknown")
        assert fits(page)

        press(page, "Look")
        page.set_input_files("#try input[capture]", files(pngs("pike", 1)))
        expect(page.locator("#try-result strong")).to_have_text(HOSTILE)
        expect(page.locator("#try-result img")).to_have_css("width", "112px")
        assert fits(page)

        press(page, "Classes")
        expect(page.locator(".class img").first).to_have_js_property("naturalWidth", 40)
        assert fits(page) and not page.locator("img[src=x]").count()
        page.locator(".class").click()
        page.get_by_label("New name").fill("cod")
        expect(page.locator("#sheet form button")).to_have_text("Merge")
        page.get_by_label("New name").fill("pike")
        press(page, "Rename")
        page.get_by_role("button", name="pike 4 shots").click()
        press(page, "Photo 2")
        press(page, "Remove 1 shot")
        page.get_by_role("button", name="pike 3 shots").click()
        press(page, "Remove class")
        expect(page.locator(".class")).to_have_count(0)
        press(page.locator("#toast"), "Undo")
        expect(page.locator("#toast")).to_contain_text("Undone: remove 'pike'")
        press(page.locator("header"), "Undo")
        expect(page.locator(".class")).to_contain_text("4 shots")
    assert len(fbn.gallery.shots("pike")) == 4


def test_undo_means_this_pages_change_and_redo_brings_one_back(browser, fbn):
    fbn.enroll("pike", photos("pike", 2))
    with serving(fbn) as listener, visit(browser, listener.links()[0], **PHONE) as page:
        press(page, "Classes")
        page.locator(".class").click()
        press(page, "Remove class")
        expect(page.locator("#toast")).to_contain_text("Removed pike")
        fbn.enroll("perch", photos("perch", 2))  # as someone else might
        press(page.locator("#toast"), "Undo")
        expect(page.locator("#toast")).to_contain_text("Another change has come since: enrol 'perch'")
        expect(page.locator(".class")).to_contain_text("perch")

        asked = []
        page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.accept()))
        expect(page.locator("#undo")).to_have_attribute("title", "Undo: enrol 'perch'")
        press(page.locator("header"), "Undo")
        expect(page.locator(".class")).to_have_count(0)
        assert "enrol 'perch'" in asked[0]
        press(page.locator("header"), "Redo")
        assert fits(page)
        press(page.locator("#sheet"), "Redo")
        expect(page.locator(".class")).to_contain_text("perch")


def test_on_a_desktop_drop_photos_name_unknowns_and_follow_the_camera(browser, fbn, tmp_path):
    sightings = Sightings(tmp_path / "unknown", fbn)
    for kind, count in (("perch", 4), ("tench", 1)):
        keep_each(sightings, fbn, photos(kind, count))
    with LoopbackCamera(scene("pike"), fps=15) as camera:
        lookout = Lookout(
            Watcher(fbn), partial(Feed, Source.parse(camera.url), fbn.bundle.preprocessing), lambda event: None
        )
        with serving(fbn, sightings, lookout) as listener, visit(browser, listener.links()[0]) as page:
            group = page.locator(".group", has_text="4 alike")
            press(group, "Photo 1")
            group.get_by_role("combobox").fill("perch")
            press(group, "Enrol 3")
            expect(page.locator("#sheet")).to_contain_text("lean to unknown")
            press(page, "Close")
            expect(page.locator(".class")).to_contain_text("perch3 shots")
            rest = page.locator(".group", has_text="2 seen once")
            press(rest, "Photo 1")
            page.once("dialog", lambda dialog: dialog.accept())
            press(rest, "Discard")
            expect(page.locator(".group h3")).to_have_text("1 seen once")

            expect(page.locator("#live-answer strong")).to_have_text("Unknown")
            press(page, "Teach this")
            dropped = page.evaluate_handle(
                """bytes => {
                    const data = new DataTransfer();
                    data.items.add(new File([new Uint8Array(bytes)], "a.png"));
                    return data;
                }""",
                list(pngs("pike", 1)[0]),
            )
            page.dispatch_event("#teach .drop", "drop", {"dataTransfer": dropped})
            page.get_by_label("Class name").fill("pike")
            press(page, "Enrol 2 photos")
            expect(page.locator("#live-answer strong")).to_have_text("pike")

            fbn.gallery.rename("pike", "jack")  # as someone else might
            expect(page.locator(".class").first).to_contain_text("jack")
            camera.stop()
            expect(page.locator("#live-problem")).to_contain_text("Lost rtsp://")
            expect(page.locator("#live-frame")).to_be_hidden()


def test_not_this_is_said_of_photos_the_live_frame_and_sightings(browser, fbn, tmp_path):
    sightings = Sightings(tmp_path / "unknown", fbn)
    keep_each(sightings, fbn, photos("perch", 4))
    with LoopbackCamera(scene("pike"), fps=15) as camera:
        lookout = Lookout(
            Watcher(fbn), partial(Feed, Source.parse(camera.url), fbn.bundle.preprocessing), lambda event: None
        )
        with serving(fbn, sightings, lookout) as listener, visit(browser, listener.links()[0]) as page:
            page.set_input_files("#try input[capture]", files(pngs("cod", 1)))
            page.set_input_files("#teach input[multiple]", files(pngs("boot", 2)))
            expect(page.locator("#live-frame")).to_be_visible()
            for section, shots in (("#unknowns", 4), ("#try", 5), ("#teach", 7), ("#live", 8)):
                press(page.locator(section), "Not this")
                expect(page.locator(".not-this")).to_contain_text(f"{shots} shots")
            expect(page.locator(".group")).to_have_count(0)
            expect(page.locator("#try-result strong")).to_have_text("Unknown")
            page.locator(".not-this").click()
            press(page, "Photo 2")
            press(page, "Remove 1 shot")
            page.locator(".not-this", has_text="7 shots").click()
            press(page, "Remove all")
            expect(page.locator(".not-this")).to_have_count(0)
    assert not fbn.gallery.shots(NOT_THIS)


def test_the_token_is_typed_or_comes_with_the_link(browser, fbn):
    fbn.enroll("pike", photos("pike", 1))
    with serving(fbn, token="chosen") as listener:
        (link,) = listener.links()
        with visit(browser, link) as page:
            page.get_by_label("Token").fill("wrong")
            press(page, "Open")
            expect(page.locator("#sign-in-error")).to_have_text("That is not the token.")
            page.get_by_label("Token").fill("chosen")
            press(page, "Open")
            expect(page.locator(".class img")).to_have_js_property("naturalWidth", 40)
        with visit(browser, f"{link}#token=chosen") as page:
            expect(page.locator(".class")).to_be_visible()
            assert page.url == link
            page.reload()
            expect(page.locator(".class")).to_be_visible()


def test_another_page_in_the_same_browser_can_neither_change_nor_see(browser, fbn, tmp_path):
    fbn.enroll("pike", photos("pike", 1))
    other = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=other.serve_forever, args=[0.05], daemon=True).start()
    with serving(fbn) as listener, other, browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
        seen = page.evaluate(
            """async ([link, shot]) => {
                await fetch(`${link}api/undo`, {method: "POST", mode: "no-cors"}).catch(() => {});
                const image = Object.assign(new Image(), {src: `${link}api/photos/${shot}`});
                return image.decode().then(() => true, () => false);
            }""",
            [listener.links()[0], fbn.gallery.shots("pike")[0].id],
        )
    assert not seen and fbn.gallery.last_change() == "enrol 'pike'"
