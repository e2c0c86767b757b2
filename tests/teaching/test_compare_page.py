"""The page, in headless Chromium with the network switched off."""

import shutil

import numpy as np
import pytest

import unifiedopt as uo

LABEL = '</script><img src=x onerror="window.ran=1"><b>&amp; $title %{x}'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "the page tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML as a file. The test fails if the page reports an error or asks for anything else."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 900})
    context.set_default_timeout(120_000)
    page, file, faults = context.new_page(), tmp_path / "page.html", []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))

    def open_page(html):
        file.write_text(html, "utf-8")
        page.goto(file.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []


def settle(page):
    page.wait_for_selector("#plots[aria-busy=false]")


def slide(page, name, position):
    page.locator(name).fill(str(position))
    settle(page)


def drawn(page, panel, name):
    """The points of an entry's line in a panel; its full-strength line comes last."""
    traces = page.evaluate(f"document.getElementById('{panel}').data.map(t => [t.name, t.mode, t.x, t.y])")
    return [np.array([x, y], float).T for own, mode, x, y in traces if own == name and "lines" in mode][-1]


def card(page, index):
    rows = page.locator(".card").nth(index).locator("tr").all_inner_texts()
    return dict(row.split("\t") for row in rows)


def test_the_controls_show_the_recorded_runs(visit):
    comparison = uo.compare(
        {"Momentum": "momentum", LABEL: "amsgrad"},
        problem="bowl",
        start=(-4, 1),
        steps=20,
        rates=[0.001, 0.01, 1],
        title=LABEL,
    )
    momentum = comparison.results["Momentum"]
    page = visit(comparison.html())
    settle(page)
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
    assert all(LABEL in page.inner_text(part) for part in ("#legend", "#cards", "#ranking"))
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
    page.click("#play")
    page.wait_for_function("document.getElementById('step-shown').value === '20'")
    settle(page)
    assert page.inner_text("#play") == "Play"
    np.testing.assert_allclose(drawn(page, "curves", "Momentum")[:, 1], momentum.chosen.curve, rtol=1e-5)

    page.locator("#legend button").first.click()
    settle(page)
    assert page.locator("#left .scatterlayer .js-line").count() == 1


def test_a_notebook_shows_the_page_with_its_spread(visit):
    comparison = uo.compare("ftrl", problem="sparse", steps=5, seeds=2, learning_rate=1, rates=[])
    frame = visit(f"<meta charset=utf-8>{comparison._repr_html_()}").frames[1]
    settle(frame)
    slide(frame, "#step", 2)
    assert frame.locator("#left .ytitle").text_content() == "weights that are exactly 0 (%)"
    assert frame.locator("#curves .js-fill").count() == 1
    assert frame.is_hidden("#sweep")
    assert frame.is_hidden("#rate")
    assert float(card(frame, 0)["test loss, mean"]) == pytest.approx(comparison.results["Ftrl"].chosen.curve[2], 1e-3)
