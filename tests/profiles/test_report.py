"""The report in headless Chromium, with no network."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.profiles.traces import allocation, event, gpu_xplane, kineto, launched, step

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH"),
]
expect.set_options(timeout=60_000)

MARKUP = "</script><script>document.title=1</script><img src=x onerror=\"alert('&amp;')\"><!--$x"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, write):
    """Opens HTML as a file. The test fails if the page logs an error or asks for anything."""
    page, trouble = browser.new_page(viewport={"width": 1200, "height": 1400}, offline=True), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda r: r.url.endswith("/page.html") or trouble.append(r.url))

    def show(html):
        page.goto(write(html.encode(), "page.html").as_uri())
        return page

    yield show
    page.close()
    assert trouble == []


@pytest.fixture(scope="module")
def report(client, tmp_path_factory):
    events = []
    for number in range(2):
        at = 1000 * number
        events += [step(number + 1, at, 1000), event("cpu_op", "aten::mm", at, 10)]
        events += launched("gemm", at + 1, at + 100, 800)
        events += [event("kernel", "add", at + 900 + 10 * n, 5, 7, 0) for n in range(3)]
        events += [allocation(at + 100, 2**20, 3 * 2**20), allocation(at + 900, -(2**20), 2**21)]
    path = tmp_path_factory.mktemp("report") / "trace.json"
    path.write_bytes(kineto(events))
    return client.report(client.upload(path))


def first_column(page):
    return page.locator("tbody td:first-child").all_inner_texts()


def point_at(page, canvas, share, y):
    """Moves the mouse to a share of the way along the plot, which starts after the labels."""
    box = page.locator(canvas).bounding_box()
    page.mouse.move(box["x"] + 200 + share * (box["width"] - 200), box["y"] + y)


def test_shares_of_a_shortened_table_are_of_all_its_rows(show, client, write):
    events = [event("cpu_op", f"op{n}", n, 1) for n in range(2000)]
    trace = client.upload(write(kineto([*events, event("cpu_op", "long", 2000, 2000)])))
    page = show(client.report(trace).html)
    expect(page.locator("tbody .share").first).to_have_text("50.0%")
    expect(page.locator("#tables .note")).to_contain_text("has 1,001 more")


def test_verdict_steps_and_sortable_tables(show, report):
    page = show(report.html)
    expect(page.locator("h1")).to_have_text("Compute-bound")
    expect(page.locator(".legend li").first).to_have_text("Compute1.63 ms81.5%")
    expect(page.locator(".step")).to_have_text(["#11.00 ms", "#21.00 ms"])
    assert first_column(page) == ["gemm", "add"]
    page.get_by_role("button", name="Calls").click()
    assert first_column(page) == ["add", "gemm"]
    page.get_by_role("button", name="Calls").click()
    assert first_column(page) == ["gemm", "add"]
    page.get_by_label("Filter rows").fill("ATEN::")
    assert first_column(page) == ["gemm"]
    page.get_by_role("tab", name="Ops", exact=True).click()
    assert first_column(page) == ["aten::mm"]


def test_timeline_zooms_pans_and_names_what_is_under_the_mouse(show, report):
    page = show(report.html)
    view, tip = page.locator("#timeline output"), page.locator("#tip")

    def picture():
        return page.locator(".tracks").evaluate("canvas => canvas.toDataURL()")

    expect(view).to_have_text("Showing 2.00 ms from 0.000 ms.")
    point_at(page, "#memory canvas", 0.25, 50)
    expect(tip).to_contain_text("GPU 0: 3.0 MiB")
    point_at(page, ".tracks", 0.75, 30)
    expect(tip).to_have_text("gemmlaunched by aten::mm800.0 µs, at 1.100 ms")
    whole = picture()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(view).to_have_text("Showing 960.0 µs from 1.020 ms.")
    assert picture() != whole
    point_at(page, ".tracks", 0.25, 30)
    page.mouse.down()
    point_at(page, ".tracks", 0.75, 30)
    page.mouse.up()
    expect(view).to_contain_text("Showing 960.0 µs from 0.54")
    page.get_by_label("Zoom in").click()
    expect(view).to_contain_text("Showing 480.0 µs")
    page.keyboard.down("Control")
    point_at(page, ".tracks", 0.5, 30)
    page.mouse.wheel(0, -50)
    expect(view).to_contain_text("Showing 291.1 µs")
    page.keyboard.up("Control")
    page.get_by_text("Reset").click()
    assert picture() == whole


def test_names_stay_text(show, client, write):
    events = [event("cpu_op", MARKUP, 0, 100), *launched(MARKUP, 1, 0, 100)]
    text = kineto(events, deviceProperties=[{"name": MARKUP}])
    page = show(client.report(client.upload(write(text[:-3], "<img src=x>&amp;"))).html)
    assert page.title() == "<img src=x>&amp; · Tensoryard"
    assert first_column(page) == [MARKUP]
    point_at(page, ".tracks", 0.5, 30)
    for place in ("#source", "#tip"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("#warnings")).to_contain_text("'<img src=x>&amp;' is cut off")
    expect(page.locator("h1")).to_contain_text("(partial trace)")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_shows_inline_in_a_notebook(show, report):
    from IPython.core.formatters import DisplayFormatter

    bundle, _ = DisplayFormatter().format(report)
    frame = show(f"<!DOCTYPE html><meta charset=utf-8>{bundle['text/html']}").frame_locator(
        "iframe"
    )
    expect(frame.locator("h1")).to_have_text("Compute-bound")
    frame.get_by_label("Zoom in").click()
    expect(frame.locator("#timeline output")).to_contain_text("Showing 1.00 ms")


@pytest.mark.parametrize(
    ("files", "options", "title"),
    [
        ([gpu_xplane([("gemm", 5)])], {}, "Compute-bound"),
        ([kineto([event("user_annotation", "nothing", 0, 0)])], {}, "No verdict"),
        ([kineto(rank=0), kineto(rank=1)], {"start_ms": 50}, "Copy-bound"),
    ],
    ids=["XPlane", "no work", "ranks and an empty window"],
)
def test_sparse_traces_draw(show, client, write, files, options, title):
    trace = client.upload(*(write(data, str(n)) for n, data in enumerate(files)))
    page = show(client.report(trace, **options).html)
    expect(page.locator("h1")).to_have_text(title)
    assert "NaN" not in page.locator("main").inner_text()
