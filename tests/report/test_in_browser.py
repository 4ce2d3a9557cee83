"""The three kinds of page, used as a person would in headless Chromium."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.browser import CHROMIUM, Browser
from support.pages import DEADLOCK, LAYER, diamond, page_of

import fusel
from fusel.cli.pages import explain_model
from fusel.report.page import Graph, Node, Page, Pane, Panes, Tab
from fusel.report.script_page import script_page
from fusel.report.summary import Summary

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")

MARKUP = "</script><b>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which must neither complain nor ask for anything."""
    path = tmp_path / "page.html"

    def show(page):
        path.write_text(page.html(), "utf-8")
        browser.open(path)

    yield show
    browser.evaluate("new Promise(requestAnimationFrame)")
    assert browser.problems == []
    assert [url for url in browser.requests if not url.startswith("data:")] == [path.as_uri()]


def renamed(text, old):
    module = fusel.parse(text)
    module.name = module.entry.name = module.path = f"<!--{MARKUP}\ud800"
    for x in module.entry.instructions:
        x.name = MARKUP if x.name == old else x.name
    return module


def hostile_model(folder):
    (folder / "graph.pbtxt").write_text(diamond(MARKUP))
    return explain_model(str(folder / "graph.pbtxt"), None, ())


@pytest.mark.parametrize(
    "make",
    [
        lambda _: page_of(renamed(LAYER, "grown")),
        lambda _: page_of(renamed(DEADLOCK[0], "give1"), DEADLOCK[1]),
        hostile_model,
    ],
    ids=["module", "group", "model"],
)
def test_every_tab_draws_and_a_name_that_looks_like_markup_stays_text(make, show, browser, tmp_path):
    page = make(tmp_path)
    show(page)
    assert MARKUP in browser.texts(".node text")
    browser.click(".node", MARKUP)
    for tab in page.tabs:
        browser.click("nav button", tab.title)
        assert browser.texts("aside h2") == [MARKUP]
        assert browser.texts(".tab .card")
        assert browser.evaluate("document.querySelectorAll('b').length") == 0
        assert not browser.evaluate("/NaN|undefined/.test(document.querySelector('main').innerHTML)")


def test_selecting_a_kernel_marks_its_instructions_and_shows_its_reasons_and_code(show, browser):
    show(page_of(LAYER))
    browser.click(".pane:last-child .node", "grown")
    assert browser.texts(".twin .title") == ["negate", "exponential"]
    assert any("grown is stored" in line for line in browser.texts("aside li"))
    assert "ret" in browser.texts("aside pre")[0]
    browser.click("nav button", "Kernels")
    browser.click("circle", "product")
    browser.click("aside button", "Show in the graph")
    assert browser.texts(".selected .title") == ["dot"]


def test_search_matches_whole_lines_and_keeps_its_hits(show, browser):
    show(page_of(LAYER.replace("source_line=9", "source_line=30")))
    browser.type("nav input", "net.py:3")
    assert browser.texts(".hits a") == ["minus", "grown"]
    assert browser.texts(".hits .line") == ["net.py:3", "net.py:3-4"]
    browser.click(".hits a", "grown")
    assert (browser.texts(".panel h2"), len(browser.texts(".hits a"))) == (["grown"], 2)
    browser.evaluate("findText('5-30')")
    assert browser.texts(".hits a").count("product") == 2


def test_a_graph_opens_with_nothing_cut_off(show, browser):
    nodes = [Node(f"v{n}", "add", "f32[]", [n - 1] * bool(n)) for n in range(60)]
    show(
        Page("chain", "", "", tabs=[Tab("Graph", [Panes([Pane("All", [0])])])], graphs=[Graph("main", nodes)])
    )
    assert browser.evaluate("""(({scrollHeight, clientHeight, scrollWidth, clientWidth}) =>
        scrollHeight <= clientHeight && scrollWidth <= clientWidth)(document.querySelector('.viewport'))""")


def test_a_profiles_page_leads_from_a_line_to_its_kernel_and_its_stack(show, browser):
    def wave(x):
        return jnp.sin(x[:, None] * x).sum(axis=1)

    with fusel.profile() as profile:
        fusel.jit(lambda x: wave(x))(np.ones(500, np.float32))
    show(script_page(Summary(profile._watched)))
    assert any("jnp.sin" in text for text in browser.texts(".timed .code"))
    browser.click(".timed .kernels a")
    browser.click(".panel a", "sine")
    browser.click("summary")
    assert len([frame for frame in browser.texts("details div") if "test_in_browser.py" in frame]) >= 2


def test_the_steps_of_a_deadlock_are_marked(show, browser):
    show(page_of(*DEADLOCK))
    assert sorted(browser.texts(".stuck .step")) == list("123456")
    assert len(browser.texts(".edge.stuck")) == 6


def test_a_large_graph_is_drawn_one_neighbourhood_at_a_time(show, browser):
    nodes = [Node("x", "parameter", "f32[]", ())]
    nodes += (Node(f"v{n}", "add", "f32[]", (n - 1, 0)) for n in range(1, 100_000))
    show(
        Page("chain", "", "", tabs=[Tab("Graph", [Panes([Pane("All", [0])])])], graphs=[Graph("main", nodes)])
    )
    assert len(browser.texts(".node")) < 40
    browser.type("nav input", "v5432")
    assert browser.texts("aside a")[:2] == ["v5432", "v54320"]
    browser.click("aside a")
    assert {"v5431", "v5432", "v5433"} <= set(browser.texts(".node .detail"))
    assert len(browser.texts(".node")) < 40
