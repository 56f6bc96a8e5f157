import base64
import json
import re
import zlib

import pytest
from scaffold_cpu.view.page import check_page_path, page_html, write_page
from view.runs import run_of, voted


def unpacked(html, name):
    packed = re.search(f'id="{name}">([^<]*)<', html)[1]

    def refuse(constant):
        raise AssertionError(f"a browser cannot parse {constant}")

    return json.loads(zlib.decompress(base64.b64decode(packed)), parse_constant=refuse)


def details_of(result):
    return unpacked(page_html([run_of("run", [result])]), "problem-data-0")[0]


def test_the_page_needs_no_other_file_and_holds_no_text_as_markup():
    text = "</script><b>\ud800"
    html = page_html([run_of(text, [{"index": 0, "text": text, "question": text}])])

    assert not re.search(r"\b(src|href)=\"(?!data:)|@import|url\(|innerHTML", html)
    assert "<b>" not in html and html.encode()
    assert unpacked(html, "overview-data")["problems"][0]["question"] == text


def test_a_samples_text_is_stored_once_with_its_verdict_on_its_task():
    details = details_of(voted(0, ["so 4", "it is 5", "so 4"]))

    assert [task["sample"]["correct"] for task in details["trace"]["tasks"]] == [True, False, True]
    assert json.dumps(details).count("it is 5") == 1
    assert details["tally"] == [
        {"answer": "4", "votes": 2, "correct": True},
        {"answer": "5", "votes": 1, "correct": False},
    ]


def test_problems_are_matched_by_fingerprint_and_repeats_stay_apart():
    def run(*fingerprints):
        results = [{"index": i, "text": "", "fingerprint": f} for i, f in enumerate(fingerprints)]
        return run_of("run", results)

    problems = unpacked(page_html([run("a", "b", "a"), run("b", "c")]), "overview-data")["problems"]

    present = [[bool(result) for result in problem["results"]] for problem in problems]
    assert present == [[True, False], [True, True], [False, True], [True, False]]


def test_values_that_a_browser_would_change_or_refuse_are_text():
    result = voted(0, ["so 4", "so 5"])
    result["trace"]["tasks"][0] |= {"seed": 2**63 - 1, "score": float("nan")}
    result["metadata"]["votes"] = "not a tally"
    details = details_of(result)

    assert details["trace"]["tasks"][0]["seed"] == "9223372036854775807"
    assert details["trace"]["tasks"][0]["score"] == "NaN"
    assert [group["answer"] for group in details["tally"]] == ["4", "5"]


@pytest.mark.parametrize(
    ("trace", "notice"), [({"version": 2}, "version 2"), ({"version": 1, "tasks": 3}, "damaged")]
)
def test_a_trace_that_cannot_be_read_costs_only_itself(trace, notice):
    details = details_of(voted(0, ["so 4"]) | {"trace": trace})

    assert notice in details["notice"]
    assert [sample["text"] for sample in details["samples"]] == ["so 4"]


def test_a_page_replaces_an_earlier_page_and_nothing_else(tmp_path):
    page, notes = tmp_path / "page.html", tmp_path / "notes.html"
    write_page(page, "<!doctype html>one")
    write_page(page, "<!doctype html>two")
    notes.write_text("my notes")

    for path, cause in (
        (notes, "will not be overwritten"),
        (tmp_path, "is a folder"),
        (tmp_path / "missing" / "page.html", "its folder does not exist"),
    ):
        with pytest.raises(ValueError, match=cause):
            check_page_path(path)
    assert page.read_text().endswith("two")
    assert sorted(tmp_path.iterdir()) == [notes, page]
