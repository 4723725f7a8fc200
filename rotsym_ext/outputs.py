"""The rule for every output: it replaces only what this package wrote as the same kind, and is never read as data."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from .files import StrPath, atomic_write, check_writable

MODEL_KEY = "rotsym"  # of a safetensors file's metadata
EXPLANATION_SUFFIX = ".explained.png"
FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
STUDY_SETTINGS, STUDY_RUNS = "settings.json", "runs"
ONNX_PRODUCER = "rotsym"
BENCHMARK_KEY = "rotsym_benchmark"  # the first of its JSON file
REPORT_PAGE = "report.html"
REPORT_TABLES = ("images.csv", "test_images.csv")
REPORT_FIGURES = ("confusion.svg", "calibration.svg", "test_confusion.svg", "test_calibration.svg", "stability.svg")

_STUDY_FILES = (STUDY_SETTINGS, "results.json", "table.md", "boxplot.png", "rate.png")
_SIGNATURE = b"rotsym figure, SHA-256 "
_SIGNED_TAIL = len(_SIGNATURE) + 64 + 16  # the digest, and at most a PNG's checksum and last chunk
_COMMENTS = {".pdf": (b"% ", b"\n"), ".svg": (b"<!-- ", b" -->\n"), ".html": (b"<!-- ", b" -->\n")}
_PNG_END = 12  # bytes of the last chunk


class Kind(NamedTuple):
    """A kind of output: what users call it, and how to tell that an existing file is one."""

    name: str
    recognise: Callable[[Path], bool]


def check_output(path: StrPath, kind: Kind) -> None:
    """Raise what `write_output` would, before slow work. An empty file may be replaced, as nothing is lost."""
    check_writable(path)
    if os.path.exists(path) and os.path.getsize(path) and not kind.recognise(Path(path)):
        raise ValueError(f"{path}: exists and is not {kind.name}; choose another name, as rotsym will not overwrite it")


def write_output(path: StrPath, kind: Kind, content: bytes) -> None:
    check_output(path, kind)
    with atomic_write(path) as file:
        file.write(content)


def is_output(path: Path) -> bool:
    """Whether a file that turns up among the user's images was written by this package."""
    try:
        if path.name.endswith(EXPLANATION_SUFFIX) or _is_part_of_study(path):
            return True
        return path.is_file() and _KINDS_BY_SUFFIX.get(path.suffix.lower(), MODEL).recognise(path)
    except OSError:  # reading it as an image reports the cause
        return False


def sign_figure(content: bytes, suffix: str) -> bytes:
    """End a figure with a comment that holds its digest, so that one which the user has edited counts as theirs."""

    def signed(head: bytes) -> bytes:
        return head + _SIGNATURE + _digest(head)

    if suffix != ".png":
        opening, closing = _COMMENTS.get(suffix, (b"", b""))  # a JPEG ends at its own marker
        return signed(content + opening) + closing
    body, chunk = content[:-_PNG_END], b"tEXtComment\0"
    size = len(signed(chunk)) - len(b"tEXt")
    body = signed(body + size.to_bytes(4, "big") + chunk)
    return body + zlib.crc32(body[-size - 4 :]).to_bytes(4, "big") + content[-_PNG_END:]


def sign_report(page: bytes, tables: Iterable[bytes]) -> bytes:
    """A CSV file can hold no comment, so the page has the digests of its tables as well as its own."""
    return sign_figure(page + b"".join(map(_table_comment, tables)), ".html")


def _table_comment(table: bytes) -> bytes:
    return b"<!-- rotsym table, SHA-256 " + _digest(table) + b" -->\n"


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _is_figure(path: Path) -> bool:
    with open(path, "rb", buffering=0) as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _SIGNED_TAIL, 0))
        if _SIGNATURE not in file.read(_SIGNED_TAIL):
            return False
    head, _, tail = path.read_bytes().rpartition(_SIGNATURE)
    return tail.startswith(_digest(head))


def _is_model(path: Path) -> bool:
    start = f'{{"__metadata__":{{"{MODEL_KEY}":'.encode()
    with open(path, "rb") as file:
        return file.read(8 + len(start))[8:] == start


def _is_export(path: Path) -> bool:
    """An ONNX file opens with the version of its format, in two bytes, and then the name of its producer."""
    field = bytes([0x12, len(ONNX_PRODUCER)]) + ONNX_PRODUCER.encode()
    with open(path, "rb") as file:
        return file.read(2 + len(field))[2:] == field


def _is_benchmark(path: Path) -> bool:
    start = f'{{\n  "{BENCHMARK_KEY}":'.encode()
    with open(path, "rb") as file:
        return file.read(len(start)) == start


def _is_report_table(path: Path) -> bool:
    page = path.with_name(REPORT_PAGE)
    return path.name in REPORT_TABLES and page.is_file() and _table_comment(path.read_bytes()) in page.read_bytes()


def _is_part_of_study(path: Path) -> bool:
    if path.name not in _STUDY_FILES or path.is_symlink():
        return False
    return (path.parent / STUDY_SETTINGS).is_file() and (path.parent / STUDY_RUNS).is_dir()


MODEL = Kind("a rotsym model", _is_model)
FIGURE = Kind("a figure as rotsym drew it", _is_figure)
STUDY = Kind("part of a rotsym study", _is_part_of_study)
EXPORT = Kind("an ONNX file from rotsym", _is_export)
PAGE = Kind("a report as rotsym wrote it", _is_figure)
TABLE = Kind("the unedited table of the report beside it", _is_report_table)
BENCHMARK = Kind("the figures of a rotsym benchmark", _is_benchmark)
_KINDS_BY_SUFFIX = {
    **dict.fromkeys(FIGURE_SUFFIXES, FIGURE),
    ".onnx": EXPORT,
    ".html": PAGE,
    ".csv": TABLE,
    ".json": BENCHMARK,
}

# Names by which other programs would take a model file for a format of theirs.
_OTHER_FORMATS = re.compile(
    r"\.(onnx|pt[2h]?|ckpt|pkl|pickle|joblib|h5|hdf5|keras|pb|tflite|gguf|np[yz]|mat|zip|tar|gz"
    r"|[ct]sv|txt|md|json|ya?ml|xml|html|py|ipynb|docx?|xlsx?|pptx|png|jpe?g|tiff?|bmp|gif|webp|pdf|svg)"
)


def check_model_path(path: StrPath) -> None:
    """Refuse a name or a place at which a model cannot be saved."""
    check_output(path, MODEL)
    check_model_name(path)


def check_model_name(path: StrPath) -> None:
    if _OTHER_FORMATS.fullmatch(suffix := Path(path).suffix.lower()):
        raise ValueError(f"{path}: a model is saved in the safetensors format, not as {suffix}; name it *.safetensors")


def check_figure_path(path: StrPath) -> None:
    """Refuse a name or a place at which a figure cannot be saved."""
    if Path(path).suffix.lower() not in FIGURE_SUFFIXES:
        raise ValueError(f"{path}: the figure's name must end in .png, .jpg, .pdf or .svg")
    check_output(path, FIGURE)


def check_export_path(path: StrPath) -> None:
    """Refuse a name or a place at which an ONNX file cannot be saved."""
    check_output(path, EXPORT)
    if Path(path).suffix.lower() != ".onnx":
        raise ValueError(f"{path}: a model is exported in the ONNX format; name it *.onnx")


def check_benchmark_path(path: StrPath) -> None:
    """Refuse a name or a place at which a benchmark's figures cannot be saved."""
    check_output(path, BENCHMARK)
    if Path(path).suffix.lower() != ".json":
        raise ValueError(f"{path}: a benchmark's figures are saved as JSON; name the file *.json")


def check_report_folder(folder: StrPath) -> None:
    """Refuse a folder in which a report cannot be saved. One that does not exist is not made yet."""
    nearest = next(path for path in (Path(folder), *Path(folder).absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise ValueError(f"{nearest}: exists and is not a folder, which a report needs")
    if nearest != Path(folder):
        check_writable(nearest / Path(folder).absolute().relative_to(nearest).parts[0])
        return
    for path, kind in _report_files(folder):
        check_output(path, kind)


def write_report_files(folder: StrPath, files: dict[str, bytes]) -> None:
    """Save a report's files by their names, and remove those that only the report before it had."""
    check_report_folder(folder)
    Path(folder).mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:  # none takes its place until all are whole, since the page vouches for the tables
        for name, content in files.items():
            file = drafts.enter_context(atomic_write(Path(folder, name)))
            file.write(content)
            file.flush()
    for path, _ in _report_files(folder):
        if path.name not in files:
            path.unlink(missing_ok=True)


def _report_files(folder: StrPath) -> list[tuple[Path, Kind]]:
    paths = (Path(folder, name) for name in (*REPORT_TABLES, *REPORT_FIGURES, REPORT_PAGE))
    return [(path, _KINDS_BY_SUFFIX[path.suffix]) for path in paths]
