"""Puts the content, the style and the script into one file, and writes that safely."""

import base64
import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from scaffold_cpu.records import check_output, replacing

from .content import Json, overview, problem_details, problems_of

# One module, in this order, because a page that is one file cannot import.
_SCRIPTS = ("dom", "curve", "runs", "list", "tree", "map", "text", "cards", "problem", "main")
_STYLES = ("page", "problem")
# Higher levels take twice as long, to save a tenth.
_COMPRESSION = 3
_OPENINGS = (b"<!doctype html", b"<html")


def page_html(runs: Sequence[Json], pairs: Sequence[Json] = (), table: Sequence[Json] = ()) -> str:
    """A `table` has a row for each setting, to show in place of too many runs."""
    problems = problems_of(runs)
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(_asset("page.html")).render(
        script=Markup(script),
        script_hash=_digest(script),
        style=Markup(style),
        style_hash=_digest(style),
        overview=_packed({**overview(runs, pairs, problems), "table": list(table)}),
        # Each on its own, so that the browser unpacks only the one that is being read.
        problems=(_packed(problem_details(results)) for results in problems),
    )


def notebook_frame(html: str) -> str:
    """The page in a frame that cannot reach the notebook, nor be restyled by it."""
    frame = Markup(
        '<iframe title="What the method did" sandbox="allow-scripts" srcdoc="{}" '
        'style="width: 100%; height: 640px; border: 0; resize: vertical"></iframe>'
    )
    return str(frame.format(html))


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> Markup:
    return Markup(base64.b64encode(hashlib.sha256(text.encode()).digest()).decode())


def _packed(value: Any) -> str:
    """As base64, no text of a model's or a file's can be taken for markup."""
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        # Python's JSON has NaN and the infinities, and a browser's has not.
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return base64.b64encode(zlib.compress(text.encode(), _COMPRESSION)).decode()


def check_page_path(path: str | os.PathLike[str]) -> None:
    """Raise a `ValueError` if the page could not or must not be written there."""
    check_output(Path(path), "an HTML page", is_such=_is_page)


def write_page(path: str | os.PathLike[str], html: str) -> None:
    check_page_path(path)
    with replacing(Path(path)) as draft:
        draft.write_bytes(html.encode())


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(256).lstrip().lower().startswith(_OPENINGS)
