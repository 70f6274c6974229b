"""End-to-end tests of the viewer and the API docs in Chromium."""

import base64
import json
import re
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import httpx2
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from serve_app.limits import MAX_BODY_BYTES
from serve_app.rendering import render_view
from serve_app.serialized_scene import SerializedScene
from tests.serving.chromium import (
    PAGE_OPTIONS_BY_DEVICE,
    assert_no_horizontal_overflow,
    launch_chromium,
    requires_chromium,
)
from tests.support.appearances import build_appearances
from tests.support.helpers import (
    INPUT_DIRECTORY,
    OFFICE_CSV,
    SPATIALLM_LAYOUT,
    build_roomplan_capture,
    read_office_rows,
    write_table,
)

pytestmark = requires_chromium
on_both_devices = pytest.mark.parametrize("device", PAGE_OPTIONS_BY_DEVICE)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def client(server_url):
    with httpx2.Client(base_url=f"{server_url}/v1", timeout=120) as client:
        yield client


@pytest.fixture
def device():
    return "desktop"


@pytest.fixture
def page(browser, device, client, server_url):
    """Yield a page that shows the office. Assert that it has no third-party request, exception or alert."""
    page, hosts, page_errors = browser.new_page(**PAGE_OPTIONS_BY_DEVICE[device]), set(), []
    page.on("request", lambda request: hosts.add(urlsplit(request.url.removeprefix("blob:")).netloc))
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("dialog", lambda dialog: page_errors.append(dialog))
    client.put("/scenes/office/file", content=OFFICE_CSV.read_bytes()).raise_for_status()
    page.goto(f"{server_url}/?scene=office")
    expect(page.locator("#summary")).to_have_text("office: 15 objects")
    yield page
    assert_no_horizontal_overflow(page)
    page.close()
    assert (hosts, page_errors) == ({urlsplit(server_url).netloc}, [])


def upload_file(page, path, **options):
    page.set_input_files("#file", path)
    for name, value in options.items():
        page.select_option(f"#upload-form [name={name}]", value)
    page.click("#upload")


def choose_scene(page, search_text):
    page.click("#scene")
    page.fill("#scene-search", search_text)
    page.press("#scene-search", "Enter")


def drop_files(page, content_by_name):
    script = """contents => {
        const data = new DataTransfer();
        for (const [name, text] of Object.entries(contents)) data.items.add(new File([text], name));
        return data;
    }"""
    page.dispatch_event("#canvas", "drop", {"dataTransfer": page.evaluate_handle(script, content_by_name)})


def submit_query(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def get_address(page):
    return dict(parse_qsl(page.evaluate("() => location.search")[1:]))


def get_answer_centroid(page):
    """Return the centroid, in canvas pixels, of everything drawn in the answer's color."""
    return page.evaluate("""async () => {
        await new Promise(requestAnimationFrame);
        const canvas = document.querySelector("canvas"), {width, height} = canvas;
        const {data} = canvas.getContext("2d").getImageData(0, 0, width, height), pixels = [];
        for (let i = 0; i < data.length; i += 4)
            if (data[i] == 0xd6 && data[i + 1] == 0x33 && data[i + 2] == 0x6c) pixels.push(i / 4);
        const mean = (getValue) => pixels.reduce((sum, pixel) => sum + getValue(pixel), 0) / pixels.length;
        return {x: mean((pixel) => pixel % width), y: mean((pixel) => pixel / width)};
    }""")


def test_query_shows_answer_candidates_and_landmark(page, trained_grounder, office_scene):
    submit_query(page, "the laptop on the desk")
    expect(page.locator("#summary")).to_have_text("Found: laptop (id 9)")
    expect(page.locator("#candidates li")).to_have_count(5)
    landmark, *_ = trained_grounder.ground(office_scene, "the laptop on the desk", 90).landmarks
    expect(page.locator("#landmarks")).to_contain_text(f"{landmark.label} (id {landmark.id})")


def test_rotating_by_keyboard_swaps_left_and_right(page):
    submit_query(page, "the desk on the left")
    expect(page.locator("#summary")).to_have_text("Found: desk (id 3)")
    x_at_heading_90 = get_answer_centroid(page)["x"]
    for _ in range(12):
        page.press("#canvas", "ArrowLeft")
    expect(page.locator("#heading")).to_have_value("270")
    expect(page.locator("#summary")).to_have_text("Found: desk (id 4)")
    x_at_heading_270 = get_answer_centroid(page)["x"]
    submit_query(page, "the desk on the right")
    expect(page.locator("#summary")).to_have_text("Found: desk (id 3)")
    assert (
        max(x_at_heading_90, x_at_heading_270) < get_answer_centroid(page)["x"]
    )  # the rendering agrees with the model's left and right


def test_click_shows_caption_and_question_shows_answer(page, trained_grounder, office_scene):
    submit_query(page, "the couch")
    expect(page.locator("#summary")).to_have_text("Found: couch (id 12)")
    with page.expect_response("**/caption") as caption:
        page.click("#canvas", position=get_answer_centroid(page))
    assert caption.value.request.post_data_json["object_id"] == 12
    page.wait_for_function("text => caption.textContent == text", arg=trained_grounder.caption(office_scene, 12))
    page.fill("#text", "what is here?")
    page.click("#ask")
    page.wait_for_function(
        "text => summary.textContent == text", arg=f"Answer: {trained_grounder.ask(office_scene, 'what is here?', 90)}"
    )


def test_reason_distance_and_bearing_are_shown(page, trained_grounder, office_scene):
    answer = trained_grounder.ground(office_scene, "the couch", 90, position=(1, 1))
    answer = answer.model_copy(update={"status": "ambiguous", "reason": f'nothing matches "{MARKUP}"'})
    page.route("**/ground", lambda route: route.fulfill(json=answer.model_dump()), times=1)
    submit_query(page, "the couch")
    expect(page.locator("#reason")).to_have_text(f"Reason: {answer.reason}")
    best = answer.objects[0]
    pose = f"distance {best.distance:.2f} m, bearing {round(best.bearing)}°"
    expect(page.locator("#candidates li").first).to_contain_text(pose)
    page.click("#ask")
    expect(page.locator("#reason")).to_be_empty()
    expect(page.locator("#candidates li").first).to_contain_text("couch (id 12)")


def test_loading_indicator_and_error_are_shown_and_cleared(page):
    paused_routes = []
    page.route("**/classify", lambda route: paused_routes.append(route), times=1)
    submit_query(page, " ")
    expect(page.locator("#loading")).to_be_visible()
    while not paused_routes:
        page.wait_for_timeout(20)
    paused_routes[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("the text is empty")
    expect(page.locator("#loading")).to_be_hidden()
    submit_query(page, "the couch")
    expect(page.locator("#error")).to_be_hidden()


def test_dropped_table_in_millimetres_is_rejected_until_units_are_selected(page, tmp_path):
    header, *rows = read_office_rows()
    scaled_rows = [[*row[:2], *(round(1000 * float(value)) for value in row[2:8]), *row[8:]] for row in rows]
    drop_files(page, {"small.csv": write_table(tmp_path / "mm.csv", [header, *scaled_rows]).read_text()})
    page.click("#upload")
    expect(page.locator("#upload-error")).to_contain_text("set “Units” to")
    page.select_option("#upload-form [name=units]", "mm")
    page.click("#upload")
    expect(page.locator("#summary")).to_have_text("small: 15 objects")


def test_html_in_labels_ids_and_file_names_is_escaped(page, tmp_path):
    rows = read_office_rows()
    rows[12][0], rows[1][1], rows[2][1] = "<b>12", MARKUP, "=1+1"
    upload_file(page, write_table(tmp_path / f"{MARKUP}.csv", rows))
    expect(page.locator("#summary")).to_have_text(f"{MARKUP}: 15 objects")
    submit_query(page, "the couch")
    expect(page.locator("#candidates")).to_contain_text("couch (id <b>12)")
    expect(page.locator("#object")).to_contain_text(f"{MARKUP} (id 1)")
    assert page.locator("img, b").count() == 0


def test_room_names_are_rendered_as_text(page, tmp_path):
    header, *rows = read_office_rows()
    upload_file(page, write_table(tmp_path / "named.csv", [[*header, "room"], *([*row, MARKUP] for row in rows)]))
    expect(page.locator("#summary")).to_have_text("named: 15 objects")
    submit_query(page, "the couch")
    for selector in ("#summary", "#candidates", "#object"):
        expect(page.locator(selector)).to_contain_text(f"couch (id 12, {MARKUP})")
    assert page.locator("img").count() == 0


def test_sample_files_open_or_show_their_error(page, server_url, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(build_roomplan_capture()))
    (tmp_path / "layout.txt").write_text(SPATIALLM_LAYOUT)
    expected_errors = {
        "millimetres": "“Units”",
        "y-up": "choose “Up axis: y”",
        "empty-cell": "row 7: column y",
        "repeated-id": "rows 3 and 8",
        "yaw-radians": "choose “Angles: radians”",
    }
    object_counts = {"markup": 13, "plan": 6, "layout": 6}
    stems = {
        *expected_errors,
        "far-away",
        "flat-window",
        "markup",
        "no-colour",
        "room",
        "semicolons",
        "text-ids",
        "titled",
    }
    for path in sorted([*(path for path in INPUT_DIRECTORY.iterdir() if path.stem in stems), *tmp_path.iterdir()]):
        httpx2.delete(f"{server_url}/v1/scenes/{path.stem}")
        with page.expect_response("**/file?*"):
            upload_file(page, path)
        if path.stem in expected_errors:
            expect(page.locator("#upload-error")).to_contain_text(expected_errors[path.stem])
            page.click("#upload-form .cancel")
        else:
            expect(page.locator("#summary")).to_have_text(f"{path.stem}: {object_counts.get(path.stem, 11)} objects")


def test_shift_click_sends_position_in_file_frame(page):
    upload_file(page, INPUT_DIRECTORY / "y-up.csv", up="y")
    expect(page.locator("#summary")).to_have_text("y-up: 11 objects")
    for _ in range(8):
        page.press("#canvas", "ArrowUp")
    submit_query(page, "the couch")
    expect(page.locator("#summary")).to_have_text("Found: couch (id 20)")
    with page.expect_request("**/ground") as query:
        page.click("#canvas", position=get_answer_centroid(page), modifiers=["Shift"])
    assert query.value.post_data_json["position"] == pytest.approx([3, 0, -0.5], abs=0.25)


def get_object_counts(server_url, prefix):
    scenes = httpx2.get(f"{server_url}/v1/scenes").json()["scenes"]
    return {scene["scene_id"]: scene["object_count"] for scene in scenes if scene["scene_id"].startswith(prefix)}


def test_second_file_with_same_base_name_replaces_nothing_until_confirmed(page, server_url, tmp_path):
    def upload_scan(object_count):
        upload_file(page, write_table(tmp_path / "scan.csv", read_office_rows()[: object_count + 1]))

    upload_scan(15)
    expect(page.locator("#summary")).to_have_text("scan: 15 objects")
    for object_count, expected_id in ((14, "scan-2"), (13, "scan-3")):
        upload_scan(object_count)
        expect(page.locator("#conflict-question")).to_contain_text("scan")
        page.keyboard.press("Enter")  # the default is "Keep both"
        expect(page.locator("#summary")).to_have_text(f"{expected_id}: {object_count} objects")
    assert get_object_counts(server_url, "scan") == {"scan": 15, "scan-2": 14, "scan-3": 13}
    upload_scan(12)
    page.click("#replace")
    expect(page.locator("#summary")).to_have_text("scan: 12 objects")


def test_upload_options_send_nothing_until_form_is_submitted(page, server_url):
    uploads = []
    page.on("request", lambda request: request.method == "PUT" and uploads.append(request.url))
    page.set_input_files("#file", INPUT_DIRECTORY / "millimetres.csv")
    page.fill("#upload-form [name=scene_id]", "confirmed")
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowDown"):  # through m and cm
        page.keyboard.press(key)
    expect(page.locator("#upload-form [name=units]")).to_have_value("mm")
    page.click("#upload")
    expect(page.locator("#summary")).to_have_text("confirmed: 11 objects")
    assert uploads == [f"{server_url}/v1/scenes/confirmed/file?name=millimetres.csv&units=mm"]


def test_binary_files_and_numeric_classes_are_uploaded(page):
    for name, summary in (("room.xlsx", "workbook: 11 objects"), ("roomplan.usdz", "usdz: 4 objects")):
        page.set_input_files("#file", INPUT_DIRECTORY / name)
        page.fill("#upload-form [name=scene_id]", summary.partition(":")[0])
        page.click("#upload")
        expect(page.locator("#summary")).to_have_text(summary, timeout=30_000)
    upload_file(page, INPUT_DIRECTORY / "mmdet3d-pred.json")
    expect(page.locator("#upload-error")).to_contain_text("“Class names")
    page.fill("#upload-form [name=labels]", "sunrgbd")
    page.click("#upload")
    expect(page.locator("#object")).to_contain_text("sofa")


def test_crops_are_shown_for_the_candidates_and_the_selected_object(page, office_scene):
    scene = replace(office_scene, appearances=build_appearances(np.eye(len(office_scene))))
    view = render_view(SerializedScene.from_scene(scene), is_uploaded=True, store_location=None)
    expect(page.locator("#crop img")).to_have_count(0)
    page.route("**/scenes/office/view", lambda route: route.fulfill(body=view))
    page.reload()
    submit_query(page, "the couch")
    expected_url = f"data:image/jpeg;base64,{base64.b64encode(scene.appearances.crops[11]).decode()}"
    expect(page.locator("#candidates .answer img")).to_have_attribute("src", expected_url)
    page.click("#candidates .answer")
    expect(page.locator("#crop img")).to_have_attribute("src", expected_url)
    expect(page.locator("#crop img")).to_have_js_property("naturalWidth", 8)


def test_link_to_deleted_scene_shows_error_and_opens_no_other(page, server_url):
    page.goto(f"{server_url}/?scene=deleted")
    expect(page.locator("#error")).to_contain_text("no scene “deleted”")
    assert (page.inner_text("#scene-name"), page.locator("#object option").count()) == ("Choose a scene", 0)
    assert page.url.endswith("?scene=deleted")
    choose_scene(page, "office")
    expect(page.locator("#summary")).to_have_text("office: 15 objects")


def test_failed_scene_switch_leaves_list_and_answers_on_current_scene(page, server_url):
    upload_file(page, INPUT_DIRECTORY / "room.csv")
    expect(page.locator("#summary")).to_have_text("room: 11 objects")
    page.click("#scene")
    expect(page.locator("#scene-dialog")).to_be_visible()
    httpx2.delete(f"{server_url}/v1/scenes/office").raise_for_status()
    page.click("#scene-list [value=office]")
    expect(page.locator("#error")).to_contain_text("no scene “office”")
    expect(page.locator("#scene-name")).to_have_text("room")
    with page.expect_request("**/ground") as query:
        submit_query(page, "the couch")
    assert (query.value.post_data_json["scene_id"], get_address(page)["scene"]) == ("room", "room")


def test_left_handed_file_is_drawn_and_answered_like_its_mirror_image(page, tmp_path):
    submit_query(page, "the desk on the left")
    expect(page.locator("#summary")).to_have_text("Found: desk (id 3)")
    expected_pixel, (header, *rows) = get_answer_centroid(page), read_office_rows()
    for row in rows:
        row[header.index("y")] = -float(row[header.index("y")])
    upload_file(page, write_table(tmp_path / "mirrored.csv", [header, *rows]), handedness="left")
    expect(page.locator("#summary")).to_have_text("mirrored: 15 objects")
    page.fill("#heading", "270")
    with page.expect_request("**/ground") as query:
        submit_query(page, "the desk on the left")
    assert query.value.post_data_json["heading"] == 270
    expect(page.locator("#summary")).to_have_text("Found: desk (id 3)")
    assert get_answer_centroid(page) == pytest.approx(expected_pixel, abs=1)


def test_ignored_column_is_listed_until_another_scene_opens(page, tmp_path):
    header, *rows = read_office_rows()
    upload_file(page, write_table(tmp_path / "oak-room.csv", [[*header, "material"], *([*row, "oak"] for row in rows)]))
    expect(page.locator("#notes")).to_contain_text("material")
    choose_scene(page, "office")
    expect(page.locator("#notes")).to_be_hidden()


def edit_scene(page, scene_id=None, **conventions):
    page.click("#edit")
    expect(page.locator("#edit-dialog")).to_be_visible()
    if scene_id:
        page.fill("#edit-form [name=scene_id]", scene_id)
    for name, value in conventions.items():
        page.select_option(f"#edit-form [name={name}]", value)
    page.click("#save")


@on_both_devices
def test_upload_is_corrected_renamed_and_removed(page, client, server_url):
    upload_file(page, INPUT_DIRECTORY / "millimetres.csv", units="m", up="y")
    expect(page.locator("#summary")).to_have_text("millimetres: 11 objects")
    expected_rows, office = client.get("/scenes/millimetres").json()["objects"], client.get("/scenes/office").json()
    page.select_option("#object", index=2)
    page.fill("#label", MARKUP)
    page.click("#save-label")
    expect(page.locator("#object option:checked")).to_contain_text(MARKUP)
    expected_rows[2]["label"] = MARKUP

    for scene_id, message in (("office", "Choose another “Scene id”"), ("office/file", "cannot contain a slash")):
        edit_scene(page, scene_id)
        expect(page.locator("#edit-error")).to_contain_text(message)
        page.click("#edit-form .cancel")
    assert client.get("/scenes/office").json() == office

    edit_scene(page, "hall #2?", units="mm", up="z")
    expect(page.locator("#summary")).to_have_text("hall #2?: 11 objects")
    expect(page.locator("#scale")).to_contain_text("00 mm")
    table = client.get("/scenes/hall%20%232%3F").json()
    assert (table["units"], table["up"], table["objects"]) == ("mm", "z", list(map(pytest.approx, expected_rows)))
    assert (get_object_counts(server_url, "millimetres"), get_address(page)) == ({}, {"scene": "hall #2?"})

    page.click("#edit")
    page.click("#remove")
    page.keyboard.press("Enter")  # the default is "Cancel"
    assert get_object_counts(server_url, "hall") == {"hall #2?": 11}
    page.click("#remove")
    page.click("#confirm-remove")
    expect(page.locator("#summary")).to_contain_text("Removed “hall #2?”")
    assert (get_object_counts(server_url, "hall"), get_address(page), page.locator("img").count()) == ({}, {}, 0)


@on_both_devices
def test_scene_list_shows_uploads_first_and_is_searchable(page, client):
    imported = next(scene for scene in client.get("/scenes").json()["scenes"] if not scene["uploaded"])
    scenes = [imported | {"scene_id": f"{MARKUP} {index}"} for index in range(1000)]
    scenes += [imported, {"scene_id": "office", "object_count": 15, "uploaded": True}]
    page.route("**/v1/scenes", lambda route: route.fulfill(json={"scenes": scenes}))
    page.click("#scene")
    expect(page.locator("#scene-list h3")).to_have_text(["Uploaded (1)", "Imported (1,001)"])
    expect(page.locator("#scene-list [value=office]")).to_be_in_viewport()
    page.fill("#scene-search", "987 IMG")
    expect(page.locator("#scene-list button")).to_have_text([re.compile(re.escape(f"{MARKUP} 987"))])
    page.fill("#scene-search", imported["scene_id"])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#summary")).to_contain_text(imported["scene_id"])
    expect(page.locator("#edit, #label-form").filter(visible=True)).to_have_count(0)


@on_both_devices
def test_address_restores_result_and_supports_back_and_forward(page):
    summary = page.locator("#summary")
    submit_query(page, "the couch")
    expect(summary).to_have_text("Found: couch (id 12)")
    submit_query(page, "the desk on the left")
    page.fill("#heading", "270")
    page.press("#heading", "Enter")
    expect(summary).to_have_text("Found: desk (id 4)")
    page.fill("#position", "2.5, 2")
    page.press("#position", "Enter")
    expected = {"scene": "office", "text": "the desk on the left", "heading": "270", "position": "2.5, 2"}
    assert get_address(page) == expected
    expect(page.locator("#candidates")).to_contain_text("bearing")
    expected_result = page.text_content("#result")

    with page.expect_request("**/ground") as query:
        page.reload()
    assert query.value.post_data_json == {
        "scene_id": "office",
        "text": "the desk on the left",
        "heading": 270,
        "position": [2.5, 2],
    }
    expect(page.locator("#result")).to_have_text(expected_result)
    for expected_summary in ("Found: desk (id 4)", "Found: couch (id 12)", "office: 15 objects"):
        page.go_back()
        expect(summary).to_have_text(expected_summary)
    page.go_forward()
    expect(summary).to_have_text("Found: couch (id 12)")
    assert [page.input_value(f"#{name}") for name in ("text", "heading", "position")] == ["the couch", "90", ""]


@on_both_devices
def test_enter_answers_question_and_result_is_on_screen(page):
    answer = {"text": "unknown", "objects": [], "confidence": None, "reason": f"nothing matches {MARKUP}"}
    page.route("**/ask", lambda route: route.fulfill(json=answer))
    submit_query(page, "how many mugs are there")
    expect(page.locator("#summary")).to_have_text("Answer: unknown")
    expect(page.locator("#reason")).to_have_text(f"Reason: {answer['reason']}")
    for selector in ("#text", "#canvas", "#summary", "#reason"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    with page.expect_request("**/ground"):
        page.click("#find")
    assert get_address(page)["task"] == "ground"
    with page.expect_response("**/classify") as response:
        submit_query(page, "can you find the couch?")
    assert response.value.json() == {"task": "ground"}


def get_scale_pixels(page):
    """Return the length in pixels of one unit, according to the scale bar."""
    get_answer_centroid(page)  # waits for the redraw
    return page.locator("#scale").bounding_box()["width"] / float(page.inner_text("#scale").split()[0])


def test_mouse_and_keyboard_pan_and_zoom_without_rotating(page):
    submit_query(page, "the couch")
    expect(page.locator("#summary")).to_have_text("Found: couch (id 12)")
    initial, initial_scale = get_answer_centroid(page), get_scale_pixels(page)
    page.mouse.move(800, 300)
    page.mouse.down(button="right")
    page.mouse.move(700, 300, steps=2)
    page.mouse.up(button="right")
    assert get_answer_centroid(page)["x"] == pytest.approx(initial["x"] - 100, abs=25)
    page.press("#canvas", "Shift+ArrowRight")
    assert get_answer_centroid(page)["x"] == pytest.approx(initial["x"] - 60, abs=20)
    page.press("#canvas", "+")
    assert (get_scale_pixels(page), page.input_value("#heading")) == (pytest.approx(1.2 * initial_scale, 0.01), "90")
    page.click("#reset-view")
    assert get_answer_centroid(page) == initial


@pytest.mark.parametrize("device", ["phone"])
def test_pinch_zooms_and_tap_places_speaker_or_selects_object(page):
    submit_query(page, "the couch")
    expect(page.locator("#summary")).to_have_text("Found: couch (id 12)")
    canvas, couch, initial_scale = page.locator("#canvas"), get_answer_centroid(page), get_scale_pixels(page)
    canvas.tap(position=couch)
    expect(page.locator("#object option:checked")).to_have_text("couch (id 12)")
    assert page.input_value("#position") == ""
    with page.expect_request("**/ground") as query:
        canvas.tap(position={"x": couch["x"], "y": couch["y"] - 50})
    x, y, z = query.value.post_data_json["position"]
    assert (2.75 < x < 4.65, 0.9 < y < 3.5, z) == (True, True, 0)  # on the floor between the couch and the desk

    session, expected_address = page.context.new_cdp_session(page), get_address(page)
    for event_type, half_gap in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80)):
        points = [{"id": index, "x": 190 + sign * half_gap, "y": 280} for index, sign in enumerate((-1, 1))]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert get_scale_pixels(page) == pytest.approx(2 * initial_scale, 0.02)
    assert (get_address(page), page.input_value("#heading")) == (expected_address, "90")


@on_both_devices
def test_axes_follow_file_frame_and_long_ids_stay_off_canvas(page, client):
    table = client.get("/scenes/office").json()
    for row in table["objects"]:
        row["object_id"] = f"6F9619FF-8B86-D011-B42D-00C04FC9{row['object_id']:04}"
    client.put("/scenes/office", json=table).raise_for_status()
    page.add_init_script("window.labels = new Set(); CanvasRenderingContext2D.prototype.fillText = t => labels.add(t)")
    page.reload()
    submit_query(page, "the couch")
    expect(page.locator("#summary")).to_have_text("Found: couch (id 6F96…0012)")
    get_answer_centroid(page)
    assert {"couch"} <= set(page.evaluate("() => [...labels]")) <= {row["label"] for row in table["objects"]}
    page.locator("#candidates button").first.click()
    expect(page.locator("#object-id")).to_contain_text(table["objects"][11]["object_id"])

    upload_file(page, INPUT_DIRECTORY / "y-up.csv", up="y")
    expect(page.locator("#position")).to_have_attribute("placeholder", "x, z")
    get_answer_centroid(page)
    script = "lines => lines.map(({x2, y2}) => [x2, y2].map(({baseVal}) => Math.sign(Math.round(baseVal.value)) + 0))"
    assert page.locator("#axes line").evaluate_all(script) == [[1, 0], [0, -1], [0, 1]]  # right, up, towards the camera


@on_both_devices
def test_errors_name_controls(page):
    error = page.locator("#error")
    page.uncheck("#use-heading")
    submit_query(page, "the chair on my left")
    expect(error).to_have_text(re.compile("(?=.*Select “From this view”)(?=.*press “Place”)"))
    expect(error).to_be_in_viewport()
    page.check("#use-heading")
    for position, message in (("1 north", "“Position” needs two numbers"), ("900, 0", "“Position”: it is")):
        page.fill("#position", position)
        page.press("#position", "Enter")
        expect(error).to_contain_text(message)
    page.click("#place")
    page.click("#canvas")
    expect(page.locator("#candidates")).to_contain_text("bearing")
    submit_query(page, "?")
    expect(error).to_contain_text("“Description or question”: the text has no letter")


def test_file_is_sent_unchanged_and_only_after_confirmation(page, tmp_path):
    uploads = []
    page.on("request", lambda request: request.method == "PUT" and uploads.append(request.url))
    drop_files(page, {"a.csv": "", "b.csv": ""})
    expect(page.locator("#error")).to_contain_text("one file at a time")
    drop_files(page, {"a.csv": ""})
    drop_files(page, {"b.csv": ""})
    expect(page.locator("#upload-title")).to_have_text("Upload a.csv")
    page.keyboard.press("Escape")
    assert (uploads, page.get_attribute("#file", "accept")) == ([], None)

    pq.write_table(pyarrow.csv.read_csv(OFFICE_CSV), tmp_path / "binary.parquet")
    upload_file(page, tmp_path / "binary.parquet")
    expect(page.locator("#summary")).to_have_text("binary: 15 objects")
    header, *rows = read_office_rows()
    write_table(tmp_path / "two.csv", [[*header, "scene_id"], *([*row, name] for row in rows for name in "ab")])
    (tmp_path / "large.unknown").write_bytes(b"\xff" * (MAX_BODY_BYTES + 1))
    for name, message in (("two.csv", "“Scene id”: .* use one of 'a', 'b'"), ("large.unknown", "The file exceeds")):
        upload_file(page, tmp_path / name)
        expect(page.locator("#upload-error")).to_have_text(re.compile(message))
        page.click("#upload-form .cancel")


def test_api_key_is_requested_and_kept_out_of_address(page, server_url):
    def require_key(route):
        if route.request.headers.get("authorization") == "Bearer secret":
            route.continue_()
        else:
            route.fulfill(status=401, json={"error": "send the API key as `Authorization: Bearer KEY`"})

    page.route("**/v1/**", require_key)
    page.goto(f"{server_url}/?scene=office&text=the+couch")
    expect(page.locator("#error")).to_contain_text("Enter it under “API key”")
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    expect(page.locator("#summary")).to_have_text("Found: couch (id 12)")
    assert get_address(page) == {"scene": "office", "text": "the couch", "heading": "90"}


@pytest.mark.parametrize(
    ("device", "operation_count"), [pytest.param("desktop", None, marks=pytest.mark.cluster), ("phone", 1)]
)
def test_api_docs_load_offline_and_their_examples_succeed(page, server_url, operation_count):
    page.goto(f"{server_url}/docs")
    operations = page.locator(".opblock").filter(has=page.locator("[data-path^='/v1/scenes/'], .opblock-summary-post"))
    expect(operations).to_have_count(9)
    for operation in operations.all()[:operation_count]:
        operation.locator(".opblock-summary-control").dispatch_event("click")
        operation.locator(".try-out__btn").dispatch_event("click")
        with page.expect_response("**/v1/**") as response:
            operation.locator(".execute").click()
        assert response.value.ok, response.value.text()
        operation.locator(".opblock-summary-control").dispatch_event("click")
