"""The page as a reader gets it: in a real browser, from a file."""

import pytest
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import evaluate
from scaffold_cpu.scaffolding import GenerationTask, StreamGenerationTask, note
from scaffold_cpu.scaffolding.runtime.result import result_page
from scaffold_cpu.view.page import page_html, write_page
from scaffolding.scripted import GENERATION, Following, ScriptedWorker, answer
from support.replying import write_replying_model
from support.waiting import wait_until
from view.browser import chromium
from view.runs import run_of, voted

pytestmark = pytest.mark.heavy

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- {{ 7 * 7 }} &amp; \u2028🙂"


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of some runs, or of a result. The browser must have no complaint."""

    def show(content, **options):
        path = tmp_path / "page.html"
        if isinstance(content, list):
            write_page(path, page_html(content))
        else:
            write_page(path, result_page(content, "The question"))
        return browser.open(path, **options)

    yield show
    assert browser.errors() == []


@pytest.fixture(scope="module")
def two_runs():
    right, missed, wrong = ["so 4", "is 4", "a 5"], ["so 5", "is 5", "a 4"], ["so 7"] * 3
    cut = voted(2, wrong) | {"truncated": True}
    return [
        run_of("first", [voted(0, right), voted(1, missed), cut, voted(3, right)]),
        run_of("second", [voted(0, right), voted(1, right), voted(2, wrong)]),
    ]


def listed(page):
    return [int(number) for number in page.texts(".row .number")]


def generation(prompt):
    return GenerationTask(GENERATION, input_str=prompt)


def test_the_filters_and_the_search_choose_problems(show, two_runs):
    page = show(two_runs)
    kept = {}
    for name in ("right", "wrong", "missed", "cut", "disagree", "all"):
        page.one(f".filters [data-value={name}]").click()
        kept[name] = listed(page)
    assert kept == {
        "right": [1, 2, 4],
        "wrong": [2, 3],
        "missed": [2],
        "cut": [3],
        "disagree": [2],
        "all": [1, 2, 3, 4],
    }

    page.one(".filters [data-value=wrong]").click()
    page.all("option")[2].click()
    assert listed(page) == [3]
    page.one("input").send_keys("question 1")
    assert page.texts(".rows") == ["No problem matches."]


def test_a_problem_shows_each_runs_tally_and_branches(show, two_runs):
    page = show(two_runs)
    page.all(".row")[1].click()
    page.wait_for("#problem[data-position='1'] .map svg")

    assert page.texts(".column h3") == ["first", "second"]
    assert page.texts(".column:first-child .vote") == ["5✗2", "4✓1"]
    assert page.texts(".column:first-child .task .chip") == ["5✗", "5✗", "4✓"]
    page.all(".bar")[2].click()
    assert page.texts(".column:first-child .task[open] .text") == ["so 5", "a 4"]
    page.one(".column [data-value=time]").click()
    assert len(page.all("[aria-label='The tasks, by time'] .bar")) == 3

    page.driver.refresh()
    page.wait_for("#problem[data-position='1']")
    page.all(".row")[2].click()
    page.all(".row")[2].send_keys("\ue015")  # The down arrow.
    page.wait_for("#problem[data-position='3']")
    assert page.texts(".column .empty") == ["This run does not have the problem."]


def test_the_curve_has_a_band_and_rises_with_accuracy(show, two_runs):
    page = show(two_runs)
    heights = [float(dot.get_attribute("cy")) for dot in page.all(".series:last-child .point")]

    assert len(page.all(".series .band")) == 2
    assert len(heights) == 2 and heights[1] < heights[0]
    page.one("#curve [data-value=tokens_per_problem]").click()
    assert "tokens" in page.one(".plot svg").get_attribute("aria-label")


def test_shared_text_is_there_once_and_pruned_branches_are_marked(show):
    opening = "These two go on alike for a good while, " * 3

    def search(task):
        steps = [generation("Start 🙂. ") for _ in range(2)]
        yield steps
        note("too weak", task=steps[0], score=0.25, pruned=True)
        yield [generation("Start 🙂. Second 🙂 step. ") for _ in range(2)]

    replies = ["First step. ", "Second 🙂 step. ", f"{opening}then one", f"{opening}then other"]
    page = show(answer(Following(search), ScriptedWorker(replies)))
    page.run("document.querySelectorAll('.card').forEach(card => card.unfold())")

    assert page.texts(".tree .text") == ["Start 🙂. ", *replies[:3], "other"]
    assert page.texts(".repeated summary") == ["Begins as 3 does"]
    assert page.texts(".card.pruned .tag") == ["score 0.25", "pruned", "note"]
    assert "too weak" in page.texts(".card.pruned .note")[0]


def test_a_probe_is_marked_where_it_leaves_its_chain(show):
    def probing(task):
        chain = StreamGenerationTask(GENERATION, input_str="Q: ", streaming_step=4)
        yield [chain]
        yield [generation(f"Q: {chain.output_str}[answer?]")]
        yield [chain]

    page = show(answer(Following(probing), ScriptedWorker(["a🙂cdefgh", "42"])))
    page.unfold_everything()

    assert page.texts(".tree .text") == ["Q: ", "a🙂cdefgh", "[answer?]", "42"]
    assert page.one(".fork").get_attribute("data-tasks") == "2"
    assert page.run("document.querySelector('.fork').nextSibling.textContent") == "efgh"


def test_thinking_is_folded_and_unsure_tokens_are_shaded(show):
    result = voted(0, ["<think>hm</think>a?4"])
    result["trace"]["tasks"][0]["logprobs"] = {"lengths": [17, 1, 1, 1], "values": [0, 0, -2, 0]}
    page = show([run_of("run", [result])])

    assert page.texts(".task .text") == ["a?4"]
    shades = [token.value_of_css_property("background-color") for token in page.all(".token")]
    assert shades[0] == shades[2] != shades[1]
    page.one(".thinking summary").click()
    assert page.texts(".thinking .text") == ["<think>hm</think>"]


def test_model_and_file_text_stays_text(show):
    result = voted(0, [MARKUP, f"{MARKUP} 4"], question=MARKUP)
    result |= {"expected": MARKUP, "answer": MARKUP}
    result["metadata"] |= {MARKUP: MARKUP, "votes": [[MARKUP, 1]], "bar": float("nan")}
    result["trace"]["notes"].append({"time": 0, "text": MARKUP, "data": {MARKUP: MARKUP}})
    page = show([run_of(MARKUP, [result]) | {"settings": {"model": MARKUP}}])
    page.unfold_everything()

    assert page.all("img") == [] and page.run("document.title") != "ran"
    for place in (".question", ".column h3", ".prompt .text", ".task .text", ".vote .chip span"):
        assert page.texts(place)[0] == MARKUP
    assert page.run("performance.getEntriesByType('resource').length") == 0


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_in_either_scheme(show, two_runs, scheme):
    wide = run_of("w" * 80, [voted(0, ["x" * 500, "9" * 90], question="q" * 300)])
    page = show([*two_runs, wide], width=360, scheme=scheme)
    page.unfold_everything()

    def is_dark():
        colour = page.one("body").value_of_css_property("background-color")
        return int(colour.partition("(")[2].partition(",")[0]) < 128

    assert page.run("document.documentElement.scrollWidth") <= 360
    assert is_dark() == (scheme == "dark")
    page.one("#theme").click()
    assert is_dark() != (scheme == "dark")


def test_a_thousand_problems_are_listed_as_they_are_scrolled_to(show):
    result = voted(0, [f"sample {number}" for number in range(16)])
    page = show([run_of("run", [result | {"index": i, "fingerprint": i} for i in range(1000)])])
    first = len(listed(page))

    assert first < 200 and len(page.all(".task")) == 16
    page.run("document.querySelector('.rows').scrollTo(0, 1e6)")
    wait_until(lambda: len(listed(page)) > first)
    page.one("input").send_keys("#1000")
    page.wait_for("#problem[data-position='999']")


def test_a_search_hundreds_of_steps_deep_is_not_indented_off_the_page(show):
    def deep(task):
        text = "Go."
        for _ in range(300):
            yield (steps := [generation(text), generation(text)])
            text += steps[1].output_str

    page = show(answer(Following(deep), ScriptedWorker([" no", " yes"] * 300)), width=360)

    assert len(page.all(".task")) == 600
    widths = "[...document.querySelectorAll('.task')].map(card => card.offsetWidth)"
    assert min(page.run(widths)) > 200


def test_a_damaged_trace_leaves_the_output_readable(show):
    result = voted(0, ["so 4", "or 4"])
    result["trace"]["tasks"][1]["base"] = 99
    page = show([run_of("run", [result])])

    assert "damaged" in page.texts(".notice")[0]
    assert page.texts(".whole .text") == ["so 4"]


def test_a_notebook_shows_the_page_in_a_frame_apart_from_itself(browser, tmp_path):
    result = answer(Following(lambda task: [[task]]), ScriptedWorker([MARKUP]))
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<!doctype html><meta charset=utf-8>{result._repr_html_()}", "utf-8")
    page = browser.open(notebook, ready="iframe")

    assert page.run("document.querySelector('iframe').contentDocument") is None
    page.driver.switch_to.frame(page.one("iframe"))
    page.wait_for(".task .text")
    assert page.texts(".task .text") == [MARKUP]
    page.driver.switch_to.default_content()


def test_a_sweep_has_a_row_for_each_setting_and_shows_one_run_at_a_time(browser, tmp_path):
    model = write_replying_model(tmp_path / "model", ["def f(x):\n    return 3"])
    rows = [{"text": "Double it.", "test_list": ["assert f(1) == 2"]}]
    method = {"strategy": "best-of-n", "samples": 1, "options": {"scorer": "tests"}}
    sweep = {"max_tokens": range(2, 12)}
    evaluate(rows, model, seed=range(3), sweep=sweep, output=tmp_path / "runs", **method)

    assert main(["view", str(tmp_path / "runs"), "--output", str(tmp_path / "page.html")]) == 0

    page = browser.open(tmp_path / "page.html")
    assert len(page.all("table.settings tbody tr")) == 10 and page.texts(".mark") == ["0/30"]
    assert len(page.all(".column")) == 1 and len(page.all("select.run option")) == 30
    assert "assert f(1) == 2" in page.texts(".card .error")[0]
    assert browser.errors() == []
