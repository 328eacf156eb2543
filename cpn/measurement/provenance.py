"""`provenance.json`: the models, settings and library versions that produced the results in a directory."""

import hashlib
import json
import platform
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from cpn import __version__
from cpn.utils.errors import check_format_version

PROVENANCE_FILENAME = "provenance.json"
FORMAT_VERSION = 1
#: Libraries whose version is recorded if the job has imported them.
_LIBRARIES = ("torch", "celldetection", "onnxruntime", "numpy", "numba", "cv2", "tifffile")


def describe_model(name: str, file: Path | None) -> dict[str, Any]:
    """Return a model's name, path and checksum. `file` is None for an in-memory network."""
    if file is None:
        return {"name": name, "path": None, "sha256": None}
    with file.open("rb") as content:
        return {
            "name": name,
            "path": str(file.absolute()),
            "sha256": hashlib.file_digest(content, "sha256").hexdigest(),
        }


def describe_job(models: Sequence[dict[str, Any]], settings: dict[str, Any]) -> dict[str, Any]:
    versions = {"cpn": __version__, "python": platform.python_version()}
    versions |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    time = datetime.now().astimezone().isoformat(timespec="seconds")
    return {"time": time, "models": list(models), "settings": settings, "versions": versions}


def format_provenance(jobs: Mapping[str, dict[str, Any]], images: Mapping[str, list[str]]) -> str:
    """Serialise the provenance as JSON. `jobs` and `images` are keyed by the digest of a job's settings."""
    entries = [job | {"images": images[key]} for key, job in jobs.items()]
    return json.dumps({"format": FORMAT_VERSION, "jobs": entries}, indent=2, ensure_ascii=False) + "\n"


def read_provenance(directory: Path) -> dict[str, Any] | None:
    """Read the provenance.json of `directory`. Return None if it is missing or invalid."""
    try:
        content = json.loads((directory / PROVENANCE_FILENAME).read_bytes())
        check_format_version(directory / PROVENANCE_FILENAME, content["format"], FORMAT_VERSION)
        has_model_names = all(isinstance(model["name"], str) for job in content["jobs"] for model in job["models"])
        return content if has_model_names and all(isinstance(job["images"], list) for job in content["jobs"]) else None
    except (OSError, ValueError, TypeError, LookupError, RecursionError):
        return None
