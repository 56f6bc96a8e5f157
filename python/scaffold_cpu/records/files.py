"""Errors that name a file, and writing one so that nothing is lost."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath


class FileError(ValueError):
    """A file cannot be used. The message names it, and the line or the item of a JSON array."""

    def __init__(
        self, path: Path | str, cause: str, line: int = 0, item: int | None = None
    ) -> None:
        place = f", item {item}" if item else f", line {line}" if line else ""
        super().__init__(f"{path}{place}: {cause}")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Report the system's refusal as a `FileError`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        if isinstance(error, PermissionError) and os.name == "nt" and os.path.isfile(path):
            cause += " (is it open in another program?)"
        raise FileError(path, cause) from error


def check_output(
    path: Path,
    what: str,
    in_use: Mapping[Path, str] | None = None,
    is_such: Callable[[Path], bool] | None = None,
) -> None:
    """Refuse now what would fail after all the work, or would destroy another file.

    `in_use` names the command's other files, and `is_such` recognises an earlier output.
    """
    for other, role in (in_use or {}).items():
        if _is_same_file(path, other):
            raise FileError(path, f"{what} would overwrite {role}")
    with opening(path):
        if not _real(path).parent.is_dir():
            raise FileError(path, "its folder does not exist")
        if not (existed := path.exists()) or path.is_file():
            path.open("ab").close()
        else:
            kind = "a folder" if path.is_dir() else "no regular file"
            raise FileError(path, f"it is {kind}, so {what} cannot be written to it")
        if existed and is_such and path.stat().st_size and not is_such(path):
            raise FileError(path, f"it is not {what}, so it will not be overwritten")
        # An existing file needs room for a draft beside it.
        (trial := _draft_of(path) if existed else _real(path)).touch()
        trial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then takes the place of `path`. One of the two stays whole."""
    target, draft = _real(path), _draft_of(path)
    with opening(path), ExitStack() as cleanup:
        cleanup.callback(_discard, draft)
        draft.touch()
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        yield draft
        with draft.open("ab") as written:
            os.fsync(written.fileno())
        with suppress(PermissionError):
            draft.replace(target)
            return
        # Windows renames no file that a reader or a virus scanner has open, but it copies one.
        target.touch()
        with target.open("r+b") as old, draft.open("rb") as new:
            cleanup.pop_all()
            try:
                shutil.copyfileobj(new, old)
                old.truncate()
                os.fsync(old.fileno())
            except OSError as error:
                raise FileError(path, f"{error.strerror}; its whole text is in {draft}") from error
        _discard(draft)


def _draft_of(path: Path) -> Path:
    return _real(path).with_name(f"{path.name[:40]}.{uuid.uuid4().hex[:8]}.draft")


def _discard(draft: Path) -> None:
    with suppress(OSError):  # It has been renamed, or a scanner holds it.
        draft.unlink()


def _is_same_file(a: Path, b: Path) -> bool:
    with suppress(OSError):
        return a.samefile(b)
    return _real(a) == _real(b)


def _real(path: Path) -> Path:
    """Unlike `resolve`, it does not raise for a link that loops."""
    return Path(os.path.realpath(path))


def without_folder(text: str) -> str:
    """The last part of an absolute path of any system, and any other text as it is."""
    paths = (PurePosixPath(text), PureWindowsPath(text))
    return next((path.name for path in paths if path.is_absolute()), text)
