"""Resolution of model names, paths and URLs to model files. Only downloads import torch."""

import hashlib
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from cpn.utils.errors import InputError, summarize_error
from cpn.utils.files import check_path, make_directory, write_atomically

#: Each has NAME.pt and NAME.onnx in the built-in directory. A name always refers to the same weights.
BUILT_IN_MODELS = ("cells2", "cells", "nuclei2", "nuclei")
BUILT_IN_DIRECTORY = Path(__file__).parent / "builtin"
_HOSTED_MODEL_PATTERN = re.compile(r"cd://.+|https?://.+|\w+_Cpn\w+-[0-9a-f]+(\.pt)?")
_CLEARML_PREFIX = "clearml:"
#: Seconds for the server to return the model's location. The download itself has no timeout.
CLEARML_TIMEOUT = 30
_CLEARML_SCRIPT = """
import shutil, signal, sys
from clearml import InputModel

model_id, target, seconds = sys.argv[1:]
try:
    signal.alarm(int(seconds))
    model = InputModel(model_id)
    if not model.url:
        sys.exit("it has no weights")
    signal.alarm(0)
    shutil.copyfile(model.get_local_copy(extract_archive=False, raise_on_error=True), target)
except Exception as error:
    sys.exit(" ".join(str(error).split()))
"""


def _download_from_clearml(model_id: str, path: Path) -> None:
    """Download a ClearML model to `path`. The SDK runs in a subprocess, as it retries a failed request for hours."""
    command = [sys.executable, "-P", "-c", _CLEARML_SCRIPT, model_id, str(path), str(CLEARML_TIMEOUT)]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2][:300]
        cause = "the server does not answer" if process.returncode == -signal.SIGALRM else last_line
        raise InputError(
            f"clearml:{model_id}: cannot be fetched ({cause}). Check the id, and your clearml.conf or CLEARML_API_HOST."
        )


def _fetch_from_clearml(model_id: str) -> Path:
    """Return the path of a ClearML model in the user's cache. One of the ranks that share the cache downloads it."""
    import fcntl

    if not re.fullmatch(r"[0-9A-Za-z]{1,64}", model_id):
        raise InputError(f"clearml:{model_id}: is not a valid model id. Copy the id from the model's page in ClearML.")
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cpn" / "clearml"
    path = directory / f"{model_id}.pt"
    if path.exists():
        return path
    if find_spec("clearml") is None:
        raise InputError(f"clearml:{model_id}: needs the package clearml. Install it: pip install clearml")
    make_directory(directory)
    with (directory / ".lock").open("a") as lock:
        with suppress(OSError):  # without file locks, ranks may download concurrently
            fcntl.lockf(lock, fcntl.LOCK_EX)
        if not path.exists():
            with write_atomically(path) as partial:
                _download_from_clearml(model_id, partial)
    return path


def _download_hosted_model(name: str) -> Path:
    """Return the path of a URL or of a celldetection model in torch's cache, and download it if it is missing."""
    import torch

    name = name.removeprefix("cd://")
    url = name if name.startswith("http") else f"https://celldetection.org/torch/models/{name.removesuffix('.pt')}.pt"
    file_name = url.rpartition("/")[2]
    hash_match = re.search(r"-([0-9a-f]{8,})\.", file_name)
    if url == name:  # different URLs may end in the same name, such as best.pt
        file_name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{file_name}"
    path = Path(torch.hub.get_dir()) / "checkpoints" / file_name
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_match[1] if hash_match else None, progress=False)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{url}: cannot be downloaded ({summarize_error(error)}). Download it on another machine, and pass "
                "the file's path."
            ) from None
    return path


def _find_local_model(name: str | Path) -> Path | None:
    path = Path(os.path.expanduser(name))
    return next((file for file in (path, path / "best.pt", path / "last.pt") if os.path.isfile(file)), None)


def resolve_model_path(name: str | Path, exported: bool = False) -> Path:
    """Resolve `name` to a model file. Local paths take precedence.

    `name` is a model file, a run directory (its best model, otherwise its last), a built-in model (the ONNX file if
    `exported`, otherwise the torch file) or a hosted model, which is downloaded to a cache.
    """
    if (local_path := _find_local_model(name)) is not None:
        return local_path
    text = str(name)
    if text in BUILT_IN_MODELS:
        return BUILT_IN_DIRECTORY / (f"{text}.onnx" if exported else f"{text}.pt")
    if text.startswith(_CLEARML_PREFIX):
        return _fetch_from_clearml(text.removeprefix(_CLEARML_PREFIX))
    if _HOSTED_MODEL_PATTERN.fullmatch(text):
        return _download_hosted_model(text)
    path = Path(os.path.expanduser(name))
    check_path(path)
    check_path(path / "best.pt")
    raise InputError(
        f"{name}: model not found. Specify a model file, a run directory with best.pt or last.pt, or one of "
        f"{', '.join(BUILT_IN_MODELS)}."
    )


def is_built_in(name: object) -> bool:
    return isinstance(name, str | Path) and str(name) in BUILT_IN_MODELS and _find_local_model(name) is None


def is_exported(name: object) -> bool:
    """Return whether `name` is a file of `cpn export`, by its suffix or its first field, the ONNX version."""
    if not isinstance(name, str | Path) or (path := _find_local_model(name)) is None:
        return False
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".onnx" or file.read(1) == b"\x08"
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from None
