"""The page, in headless Chromium with the network switched off."""

import functools
import itertools
import shutil

import numpy as np
import pytest

import unifiedopt as uo

LABEL = '</script><img src=x onerror="window.ran=1"><b>&amp; $title %{x}'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCREENS = {
    "projector": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 390, "height": 720}, "has_touch": True, "is_mobile": True},
}
on_both_screens = pytest.mark.parametrize("screen", SCREENS)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "the page tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def screen():
    return "projector"


@pytest.fixture(scope="module")
def tab(browser):
    """One for each screen, since a new tab takes longer to start than most tests do to run."""
    return functools.cache(lambda screen: browser.new_page(offline=True, **SCREENS[screen]))


@pytest.fixture
def visit(tab, screen, tmp_path_factory):
    """Opens HTML as a file. The test fails if the page reports an error or asks for anything else."""
    page, file, faults = tab(screen), tmp_path_factory.getbasetemp() / "page.html", []
    page.set_default_timeout(120_000)
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "request": lambda request: request.url == file.as_uri() or faults.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_page(html):
        file.write_text(html, "utf-8")
        page.goto(file.as_uri())
        settle(page.frames[-1])
        return page

    yield open_page
    page.evaluate("history.replaceState(null, ''); scrollTo(0, 0)")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


def settle(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.wait_for_selector("#plots[aria-busy=false]")


def slide(page, name, position):
    page.locator(name).fill(str(position))
    settle(page)


def drawn(page, panel, name):
    """The points of an entry's line in a panel; its full-strength line comes last."""
    traces = page.evaluate(f"document.getElementById('{panel}').data.map(t => [t.name, t.mode, t.x, t.y])")
    return [np.array([x[: len(y)], y], float).T for own, mode, x, y in traces if own == name and "lines" in mode][-1]


def card(page, index):
    rows = page.locator(".card").nth(index).locator("tr").all_inner_texts()
    return dict(row.split("\t") for row in rows)


def head(page, panel, name):
    """Where an entry's marker is on the screen, and its fill and outline there."""
    return page.evaluate(
        """([panel, name]) => {
            const marks = [...document.querySelectorAll(`#${panel} .trace`)]
                .filter(({__data__: [{trace}]}) => trace.name === name && trace.mode === "markers");
            const mark = marks.flatMap(trace => [...trace.querySelectorAll(".point")]).at(-1);
            mark.scrollIntoView({block: "center"});
            const {x, y, width, height} = mark.getBoundingClientRect();
            return {at: [x + width / 2, y + height / 2], fill: mark.style.fill, shape: mark.getAttribute("d")};
        }""",
        [panel, name],
    )


def ranked(page):
    """The rank, label, rate and final loss in each row."""
    return [row.locator("td").all_inner_texts()[:4] for row in page.locator("#ranking tbody tr").all()]


def boxes(page, selector):
    """Left, top, right and bottom on the screen."""
    script = "nodes => nodes.map(n => n.getBoundingClientRect()).map(r => [r.left, r.top, r.right, r.bottom])"
    return page.locator(selector).evaluate_all(script)


def overlap(one, other):
    return all(one[i] < other[i + 2] and other[i] < one[i + 2] for i in (0, 1))


def broken_numbers(page):
    return page.evaluate(
        r"""() => {
            const broken = [], range = new Range();
            const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
            for (let node; (node = texts.nextNode()); ) {
                if (node.parentElement.closest("script, svg")) continue;
                for (const {0: number, index} of node.data.matchAll(/-?\d[\d.]*(e[-+]?\d+)?/g)) {
                    range.setStart(node, index);
                    range.setEnd(node, index + number.length);
                    if (range.getClientRects().length > 1) broken.push(number);
                }
            }
            return broken;
        }"""
    )


def assert_legible_ticks(page):
    for panel, axis in itertools.product(["curves", "sweep"], "xy"):
        labels = boxes(page, f"#{panel} .{axis}tick text")
        assert len(labels) >= 2
        assert not any(itertools.starmap(overlap, itertools.combinations(labels, 2)))


@pytest.fixture(scope="module")
def valley():
    """Momentum is the best at 0.0032, where its path is wild, and the worst at 0.01."""
    return uo.compare("sgd", "momentum", "adam", steps=120, rates=[0.0001, 0.001, 0.0032, 0.01])


def test_the_controls_show_the_recorded_runs(visit):
    comparison = uo.compare(
        {"Momentum": "momentum", LABEL: "amsgrad"},
        problem="bowl",
        start=(-4, 1),
        steps=20,
        rates=[0.001, 0.01, 1],
        title=LABEL,
        calm=False,
    )
    momentum = comparison.results["Momentum"]
    page = visit(comparison.html())
    assert page.locator(".xtitle, .ytitle").all_text_contents() == [
        *("x", "y"),
        *("step", "loss"),
        *("learning rate (× diverged)", "final loss"),
    ]
    assert "tuned on the same budget" in page.inner_text("#method")
    assert "v_max ← max(v_max, v)" in page.locator(".card pre").nth(1).inner_text()
    np.testing.assert_allclose(drawn(page, "left", "Momentum"), momentum.chosen.tracked[0], rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(
        drawn(page, "sweep", "Momentum")[:2, 1], [r.final_loss for r in momentum.sweep[:2]], 1e-5
    )

    # Labels are text, wherever they appear.
    assert page.title() == page.inner_text("h1") == LABEL
    assert all(LABEL in page.inner_text(part) for part in ("#legend", "#cards", "#ranking", "#leaders"))
    page.evaluate("Plotly.Fx.hover('sweep', [{curveNumber: 3, pointNumber: 0}])")
    assert page.text_content("#sweep .hovertext .name") == LABEL
    assert page.locator("img, b").count() == 0
    assert page.evaluate("window.ran") is None

    line = page.locator("#left .scatterlayer .js-line").first
    whole = line.get_attribute("d")
    slide(page, "#step", 1)
    assert line.get_attribute("d").count("L") == 1 < whole.count("L")
    assert page.locator("#left .contourlevel").count() > 5
    assert card(page, 0)["b"] == "-4, 100"

    slide(page, "#rate", 0)
    assert not page.is_checked("#own-rates")
    np.testing.assert_allclose(drawn(page, "left", "Momentum"), [[-4, 1], [-3.996, 0.9]])
    slide(page, "#rate", 2)
    assert "diverged at step 2" in page.inner_text("#legend")

    page.check("#own-rates")
    slide(page, "#step", 17)
    page.click("#play")
    page.wait_for_function("document.getElementById('step-shown').value === '20'")
    settle(page)
    assert page.inner_text("#play") == "Play"
    np.testing.assert_allclose(drawn(page, "curves", "Momentum")[:, 1], momentum.chosen.curve, rtol=1e-5)

    page.locator("#legend button").first.click()
    settle(page)
    assert page.locator("#left .scatterlayer .js-line").count() == 1


def run_cell(code):
    """What a notebook gets from a live kernel for this cell."""
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    kernel, messages = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[])), []  # on this Python
    kernel.start_kernel()
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        client.execute_interactive(code, store_history=False, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    return [message["content"] for message in messages if message["msg_type"] not in ("status", "execute_input")]


def test_a_live_notebook_shows_the_page_and_nothing_else(visit):
    arguments = {"problem": "sparse", "steps": 5, "seeds": 2, "learning_rate": 1, "rates": [], "backend": "numpy"}
    comparison = uo.compare("ftrl", **arguments)
    (output,) = run_cell(f"import unifiedopt as uo; uo.compare('ftrl', **{arguments})")
    assert set(output["data"]) == {"text/html", "image/png", "text/plain"}
    frame = visit(f"<meta charset=utf-8>{output['data']['text/html']}").frames[1]
    slide(frame, "#step", 2)
    assert frame.locator("#left .ytitle").text_content() == "weights that are exactly 0 (%)"
    assert frame.locator("#curves .js-fill").count() == 1
    assert frame.is_hidden("#sweep")
    assert frame.is_hidden("#rate")
    assert float(card(frame, 0)["test loss, mean"]) == pytest.approx(comparison.results["Ftrl"].chosen.curve[2], 1e-3)


@on_both_screens
def test_all_parts_show_the_same_runs_in_each_view_and_after_back(visit, valley):
    page = visit(valley.html())
    momentum = valley.results["Momentum"]

    def assert_shows(rate, step):
        path = momentum.at(rate).tracked[0, : step + 1]
        np.testing.assert_allclose(drawn(page, "left", "Momentum"), path, rtol=1e-5, atol=1e-9)
        assert page.locator("#legend button").nth(1).inner_text().endswith(f"rate {rate}")
        assert card(page, 1)["rate"] == str(rate)
        assert float(card(page, 1)["loss"]) == pytest.approx(momentum.at(rate).curve[step], 1e-3)
        assert page.input_value("#step") == page.inner_text("#step-shown") == str(step)

    fair = ranked(page)
    assert fair[0] == ["1", "Momentum", "0.0032 (tuned)", f"{momentum.chosen.final_loss:.3g}"]
    assert_shows(0.001, 120)
    assert card(page, 1)["ranked at rate"] == "0.0032"
    page.uncheck("#calm")
    settle(page)
    assert_shows(0.0032, 120)
    assert ranked(page) == fair

    slide(page, "#rate", 3)
    assert page.inner_text("#winner").startswith("Adam wins")
    assert ranked(page)[0] == ["1", "Adam", "0.01 (fixed)", f"{valley.results['Adam'].at(0.01).final_loss:.3g}"]
    assert "not tuned" in page.inner_text("#method")

    slide(page, "#rate", 0)
    slide(page, "#step", 7)
    page.locator("#legend button").first.click()
    before = page.inner_text("body")
    page.goto("about:blank")
    page.go_back()
    settle(page)
    assert (page.is_checked("#own-rates"), page.input_value("#rate")) == (False, "0")
    assert_shows(0.0001, 7)
    assert page.inner_text("body") == before
    assert page.locator("#left .scatterlayer .js-line").count() == 2


@on_both_screens
def test_markers_and_labels_tell_the_truth_at_the_edges(visit, screen):
    entries = {"solved": "sgd:lr=0.5", "leaving": "sgd:lr=2.2"}
    comparison = uo.compare(entries, problem="(x^2 + y^2) / 2", start=(1, 1), steps=60, rates=[])
    page = visit(comparison.html())
    (page.touchscreen.tap if screen == "phone" else page.mouse.move)(*head(page, "curves", "solved")["at"])
    label = page.text_content("#curves .hovertext .nums")
    assert float(label.split("loss ")[1].replace("−", "-")) == pytest.approx(0.25**60, rel=1e-3, abs=0)

    # The second run is off the map from step 1 and above the losses from step 21, and it diverges at step 38.
    assert comparison.ranking[1].diverged_at == 38
    for panel in ("left", "curves"):
        looks = []
        for step in (0, 37, 38):
            slide(page, "#step", step)
            looks.append(head(page, panel, "leaving"))
        inside, beyond, diverged = looks
        assert inside["shape"] == beyond["shape"] != diverged["shape"]
        assert inside["fill"] == diverged["fill"] != beyond["fill"] == "rgb(255, 255, 255)"
        assert overlap(beyond["at"] * 2, boxes(page, f"#{panel}")[0])


def test_the_cards_name_the_seed_and_the_rate_in_force(visit):
    comparison = uo.compare("sgd:lr=0.2,schedule=cosine", "prodigy", problem="noisy", steps=10, rates=[0.01, 1])
    page = visit(comparison.html())
    assert "A path is the first seed's" in page.inner_text("#method")
    assert "first seed" in page.text_content("#left .xtitle")
    for step in (1, 6, 10):
        slide(page, "#step", step)
        assert float(card(page, 0)["rate"]) == pytest.approx(0.1 * (1 + np.cos(np.pi * (step - 1) / 10)), 1e-3)

    slide(page, "#rate", 0)
    prodigy = comparison.results["Prodigy"].chosen
    assert [text.split(", ")[-1] for text in page.locator("#legend button").all_inner_texts()] == [
        "here at rate 0.01",
        "factor 1",
    ]
    assert float(card(page, 1)["d"]) == pytest.approx(prodigy.states[-1]["d"][0], 1e-2)
    np.testing.assert_allclose(drawn(page, "sweep", "Prodigy")[:, 1], prodigy.final_loss, rtol=1e-5)


@on_both_screens
def test_figures_stay_legible_and_a_swipe_on_a_plot_scrolls(visit, screen):
    entries = "adagrad:epsilon=1e-07", "ftrl:l2=0.00001234"
    page = visit(uo.compare(*entries, problem="sparse", steps=8, seeds=2, rates=[0.047, 0.32, 1.5]).html())
    assert broken_numbers(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") == SCREENS[screen]["viewport"]["width"]
    assert_legible_ticks(page)
    for panel in ("left", "curves", "sweep"):
        toolbar, (area,) = boxes(page, f"#{panel} .modebar"), boxes(page, f"#{panel} .nsewdrag")
        assert len(toolbar) == (screen == "projector")
        assert not any(overlap(box, area) for box in toolbar)
    assert page.locator("#rate").bounding_box()["width"] > 200

    fingers = page.context.new_cdp_session(page)
    ranges = "[left.layout.xaxis.range, left.layout.yaxis.range]"
    before, (left, top, *_) = page.evaluate(ranges), boxes(page, "#left .nsewdrag")[0]
    for index, kind in enumerate(["touchStart", *["touchMove"] * 6, "touchEnd"]):
        points = [{"x": left + 100 + 4 * index, "y": top + 200 - 25 * index}] * (kind != "touchEnd")
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    settle(page)
    assert page.evaluate("scrollY") > 50
    assert page.evaluate(ranges) == before


def test_a_projector_shows_all_at_once_and_the_arrow_keys_step_from_anywhere(visit):
    names = ["adam", "nadam", "lamb", "amsgrad", "sgd", "momentum", "rmsprop", "adagrad", "lars", "lion"]
    comparison = uo.compare(names, problem="digits", steps=12, seeds=1, rates=[0.01])
    page = visit(comparison.html())
    winner = comparison.ranking[0].label
    assert page.inner_text("#winner").startswith(f"{winner} wins")
    assert page.inner_text("#chosen h3").endswith(winner)
    page.click("#leaders button:has-text('AMSGrad')")
    page.select_option("#chosen select", label="layer2/kernel")
    page.evaluate("scrollTo(0, 0)")
    for left, top, right, bottom in boxes(page, "#winner, #left, #curves, #chosen table"):
        assert 0 <= left < right <= 1280
        assert 0 <= top < bottom <= 720

    step = 12
    for focus in ["#chosen select", "#step", "#rate", "#own-rates", "#play", "#legend button", "#leaders button"]:
        page.locator(focus).first.focus()
        for key in ("ArrowLeft", "ArrowLeft", "ArrowRight"):
            page.keyboard.press(key)
        step -= 1
        assert page.inner_text("#step-shown") == str(step)
    assert page.is_checked("#own-rates")
    settle(page)
    assert len(drawn(page, "curves", "Adam")) == step + 1
    rows = dict(row.split("\t") for row in page.locator("#chosen tr").all_inner_texts())
    state = comparison.results["AMSGrad"].chosen.states[step]
    assert float(rows["m (rms)"]) == pytest.approx(state["m (rms) of layer2/kernel"][0], 1e-3)


def test_a_zoom_outlasts_steps_and_gets_its_own_ticks(visit, valley):
    page = visit(valley.html())
    shown = "[curves.layout.xaxis.range, curves.layout.yaxis.range]"
    whole, (left, top, *_) = page.evaluate(shown), boxes(page, "#curves .nsewdrag")[0]
    page.mouse.move(left + 40, top + 40)
    page.mouse.down()
    page.mouse.move(left + 140, top + 70, steps=3)
    page.mouse.up()
    settle(page)
    zoomed = page.evaluate(shown)
    assert (np.diff(zoomed) < np.diff(whole) / 2).all()
    assert_legible_ticks(page)
    page.keyboard.press("Shift+ArrowLeft")
    slide(page, "#rate", 0)
    assert (page.evaluate(shown), page.input_value("#step")) == (zoomed, "110")
    page.check("#own-rates")
    page.click("#curves [data-title=Autoscale]")
    settle(page)
    assert page.evaluate(shown) == whole
