"""`cpn.export`, which `cpn export` also calls. It validates its arguments before it imports torch."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

from cpn.io import filenames
from cpn.io.images.fields import FieldOfView, list_fields
from cpn.io.output_directory import stage_output_file
from cpn.measurement.options import make_options
from cpn.models.locate import resolve_model_path
from cpn.utils.channel_lists import Channel
from cpn.utils.errors import InputError

PathName = str | os.PathLike[str]


def _find_images(sources: Sequence[PathName], option: str) -> tuple[list[str], list[FieldOfView]]:
    """Return the files that the paths or globs in `sources` expand to, and the images in them."""
    files: list[str] = []
    for source in sources:
        if not (expanded := filenames.expand_path(os.fspath(source))):
            raise InputError(f"{option} {source}: no images found. Specify files, a directory or a quoted glob.")
        files += expanded
    listing = list_fields(files)
    if listing.failed:
        raise InputError(next(iter(listing.failed.values())))
    return files, list(listing.fields)


def _check_authorship(authors: Sequence[str], license: str | None) -> str:
    """Validate `authors` and `license`. Return the licence identifier in its SPDX spelling."""
    if not authors or not license or not all(name.strip() for name in authors):
        raise InputError(
            "A bioimage.io package requires authors and a licence. Add --author NAME for each author, "
            "and --license with an SPDX identifier such as CC-BY-4.0."
        )
    if find_spec("bioimageio") is None or find_spec("bioimageio.spec") is None:
        raise InputError("A bioimage.io package needs bioimageio.spec. Install it: pip install bioimageio.spec")
    from bioimageio.spec.utils import get_spdx_licenses

    license_ids = {entry["licenseId"].casefold(): entry["licenseId"] for entry in get_spdx_licenses()["licenses"]}
    if license.casefold() not in license_ids:
        raise InputError(
            f"--license {license}: is not an SPDX identifier. Specify one such as CC-BY-4.0, CC0-1.0 or MIT; "
            "https://spdx.org/licenses lists them."
        )
    return license_ids[license.casefold()]


def _check_torchscript() -> None:
    """Raise InputError if torch lacks the deprecated TorchScript compiler. QuPath loads no other format."""
    import torch

    try:
        for name in ("script_if_tracing", "_script.script", "_trace.trace"):
            attrgetter(name)(torch.jit)
    except AttributeError:
        raise InputError(
            f"A bioimage.io package needs TorchScript, which torch {torch.__version__} no longer has. Export it in an "
            "environment with an older version: pip install 'torch<2.17'"
        ) from None


def export(
    model: PathName,
    output: PathName,
    *,
    int8: PathName | Sequence[PathName] = (),
    authors: str | Sequence[str] = (),
    license: str | None = None,
    sample: PathName | None = None,
    channels: Sequence[Channel | list[Channel]] | None = None,
    diameter: float | None = None,
    pixel_size: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Export a model file, a run directory's model or a built-in model for use without torch. Return the output path.

    FILE.onnx is for cpn itself. It is quantised to 8 bits if `int8` names a few typical images or their directory.

    FILE.zip is a bioimage.io package for Fiji and QuPath, and needs `authors` and an SPDX `license`. It accepts one
    type of image: that of `sample`, with its `channels`, its object `diameter` in pixels and its `pixel_size` in
    microns. Omitted values are taken from the sample, or else from the training images. The package includes a crop of
    the sample.
    """
    path = Path(output).expanduser()
    int8 = [int8] if isinstance(int8, str | os.PathLike) else int8
    authors = [authors] if isinstance(authors, str) else authors
    settings = {"channels": channels, "diameter": diameter, "pixel_size": pixel_size}
    settings = {key: value for key, value in settings.items() if value is not None}
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".zip"):
        raise InputError(f"{path}: the name must end in .onnx for cpn itself, or in .zip for Fiji and QuPath.")
    if suffix == ".onnx" and (settings or authors or license or sample):
        raise InputError(
            f"{path}: authors, a licence, a sample, channels and sizes are for a bioimage.io package. Omit them, "
            "or name the file .zip."
        )
    if suffix == ".zip" and int8:
        raise InputError(f"{path}: a bioimage.io package cannot compute in 8 bits. Omit --int8.")
    if channels is not None and sample is None:
        raise InputError("The channels are chosen from a sample image. Add --sample IMAGE.")
    if find_spec("torch") is None:
        raise InputError("cpn export needs torch, which this install lacks. Export where the model was trained.")
    options = make_options(settings)
    license = _check_authorship(authors, license) if suffix == ".zip" else None
    files, images = _find_images(int8, "--int8") if sample is None else _find_images([sample], "--sample")
    if sample is not None and len(files) > 1:
        raise InputError(f"--sample {sample}: matches {len(files)} files. Specify one typical image.")
    source = resolve_model_path(os.fspath(model))
    with stage_output_file(path, "export", source, [source, *files], overwrite) as temporary_path:
        if license is None:
            from cpn.exporters.onnx_export import export_onnx

            temporary_path.write_bytes(export_onnx(source, images))
        else:
            _check_torchscript()
            from cpn.exporters.bioimageio.package import write_package

            write_package(source, temporary_path, images[0] if images else None, options, authors, license)
    return path
