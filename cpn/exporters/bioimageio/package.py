"""Tracing of the graph, and packaging with its description in one zip file."""

import logging
import math
import re
import tempfile
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from bioimageio.spec import InvalidDescr, load_description
from bioimageio.spec.utils import get_sha256, write_yaml
from torch.jit._script import script  # torch 2.16 no longer exports these two from torch.jit
from torch.jit._trace import trace

from cpn import __version__
from cpn.config.keys import ReadOptions
from cpn.config.model_metadata import ModelMetadata
from cpn.data.synthetic import synthetic_cells
from cpn.evaluation.metrics import match_objects
from cpn.exporters.bioimageio.graph import InstanSegAdapter, LabelGraph
from cpn.io.images.fields import FieldOfView
from cpn.io.images.stack import Stack, open_stack
from cpn.measurement.options import Options
from cpn.models.locate import resolve_model_path
from cpn.ops.drawing import DisplayTransform
from cpn.ops.overlaps import count_overlaps
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.detectors.onnx_detector import open_session
from cpn.prediction.detectors.torch_detector import TorchDetector, build_inference_network, read_model
from cpn.prediction.network_input import prepare_input
from cpn.prediction.segmenter import Segmenter, segment_array
from cpn.transforms.channels import format_channels
from cpn.transforms.normalisation import NormalisedPlane
from cpn.utils.channel_lists import flatten_channels, has_group
from cpn.utils.errors import InputError, summarize_error

log = logging.getLogger(__name__)
#: Newer versions of the format store `documentation` as an object, which QuPath's reader does not accept.
_FORMAT_VERSION = "0.5.3"
#: deepImageJ runs opset 18 on ONNX Runtime 1.13, which does not support it.
_OPSET = 17
#: The minimum side of an image for which the normalisation matches cpn's.
MIN_SIDE = 64
#: Differs from the size of any sample, to reveal sizes that tracing has frozen.
_TRACED_SIZE = 150, 210
#: The side of a test image at the network's scale, the side of the synthetic image, and the diameter of its cells.
_SAMPLE_SIDE, _SYNTHETIC_SIDE, _SYNTHETIC_DIAMETER = 384, 192, 16
_METHOD_CITATIONS = (
    "Contour Proposal Networks: Upschulte et al., Medical Image Analysis 77, 2022, doi:10.1016/j.media.2022.102371",
    "Flows: Stringer et al., Nature Methods 18, 2021, doi:10.1038/s41592-020-01018-x",
)
#: The files of `nuclei` store no credits, and cannot change since users' records hold their checksums.
_NUCLEI_CREDITS = (
    "BBBC039v1, CC0: Caicedo et al., Cytometry A 95(9), 2019, doi:10.1002/cyto.a.23863",
    "DSB2018 (BBBC038), CC0: Caicedo et al., Nature Methods 16, 2019, doi:10.1038/s41592-019-0612-7",
    "Broad Bioimage Benchmark Collection: Ljosa et al., Nature Methods 9, 2012, doi:10.1038/nmeth.2083",
)
_DOI = re.compile(r"\b10\.\d{4,9}/[^\s;,]*[^\s;,.)]")

_README_TEMPLATE = """# {name}

Outlines the objects in a 2D image, and gives a label image of the same size, with 0 for the background.
It was exported by cpn {version}.

## Input

- It takes {channels}, as raw pixel values, with sides of at least {min_side} px. It normalises them itself.
- {size}

## Use

- **Fiji:** install this zip file in deepImageJ. Run it on the whole image, since labels restart in each tile.
- **QuPath:** unpack it into a folder of its own, in the `local` folder of the InstanSeg extension's models.
  {qupath}

## Validation

When it was exported, it agreed with `cpn predict` on its test image to an F1 of {agreement:.3f}.
`bioimageio test` checks that it still gives the same labels there. cpn's authors have run neither deepImageJ nor
QuPath with such a package. To score it, compare its labels with your own: `cpn evaluate --truth DIR --pred DIR`.

Unlike `cpn predict`, it does not search for the objects' size, repair debris or padding, or tell classes apart, and
each pixel has one label.

## Credits

{credits}
"""


class _SampleImage(NamedTuple):
    """An image of the type that a package is built for."""

    #: H x W x C, in the file's dtype.
    pixels: np.ndarray
    is_rgb: bool
    channel_names: Sequence[str] | None
    #: The factor by which it is resized for the network.
    scale: float
    pixel_size: float | None


@dataclass(frozen=True)
class ModelCard:
    """The metadata of a package."""

    name: str
    authors: Sequence[str]
    #: An SPDX identifier.
    license: str
    credits: Sequence[str]
    channel_names: Sequence[str]
    #: The microns per pixel and the typical object diameter in pixels of the expected input.
    pixel_size: float | None
    diameter: float | None


def _trace_graph(graph: LabelGraph, directory: Path, network_name: str) -> None:
    example, spatial_axes = torch.rand(1, graph.channels, *_TRACED_SIZE), {2: "y", 3: "x"}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            script(InstanSegAdapter(trace(graph, example, check_trace=False))).save(str(directory / "instanseg.pt"))
            torch.onnx.export(
                graph,
                (example,),
                directory / "model.onnx",
                input_names=["image"],
                output_names=["labels"],
                dynamic_axes={"image": {1: "channel"} | spatial_axes, "labels": spatial_axes},
                opset_version=_OPSET,
                dynamo=False,
            )
        except RuntimeError as error:
            raise InputError(
                f"{network_name} cannot be exported ({summarize_error(error)}). Predict with its .pt file."
            ) from None


def _run_graph(path: Path, image: np.ndarray, network_name: str) -> np.ndarray:
    session = open_session(path.read_bytes(), torch.get_num_threads())
    try:
        return session.run(None, {"image": image})[0]
    except Exception as error:  # ONNX Runtime's errors have no more specific base class
        raise InputError(
            f"{network_name} cannot be exported: the result fails on an image of another size "
            f"({summarize_error(error)}). Predict with its .pt file."
        ) from None


def _compute_f1(expected: np.ndarray, labels: np.ndarray) -> float:
    """Return the F1 of two label images at IoU 0.5."""
    overlaps = count_overlaps([(expected, labels)])
    return 2 * len(match_objects(overlaps, 0.5)) / (len(overlaps.truth) + len(overlaps.predicted))


def _describe_channels(card: ModelCard) -> str:
    names = card.channel_names
    return f"{len(names)} channels ({', '.join(names)})" if len(names) > 1 else "one channel"


def _describe_object_size(card: ModelCard) -> str:
    size = "as large as in the training images" if card.diameter is None else f"about {card.diameter:.0f} px across"
    return f"Objects should be {size}. For other images, export it again with --sample."


def _render_readme(card: ModelCard, agreement: float) -> str:
    qupath = "This package states no pixel size, so QuPath takes 1 µm, and resamples images to that."
    if card.pixel_size is not None:
        qupath = f"QuPath resamples images to {card.pixel_size:.3g} µm per pixel."
    return _README_TEMPLATE.format(
        name=card.name,
        version=__version__,
        channels=_describe_channels(card),
        min_side=MIN_SIDE,
        size=_describe_object_size(card),
        qupath=qupath,
        agreement=agreement,
        credits="\n".join(f"- {line}" for line in (*card.credits, *_METHOD_CITATIONS)),
    )


def _write_cover(path: Path, sample: _SampleImage, labels: np.ndarray) -> None:
    """Save the test image with the borders of its objects."""
    cover = DisplayTransform.from_sample(sample.pixels, sample.is_rgb)(sample.pixels)
    cover[cv2.erode(labels, np.ones((3, 3), np.uint8)) < labels] = 255, 220, 0
    path.write_bytes(cv2.imencode(".png", cover[..., ::-1])[1].tobytes())


def _describe_file(path: Path) -> dict[str, str]:
    return {"source": path.name, "sha256": str(get_sha256(path))}


def _describe_tensor(name: str, channel_names: Sequence[str], card: ModelCard, directory: Path) -> dict[str, Any]:
    axes: list[dict[str, Any]] = [
        {"type": "batch", "id": "batch", "size": 1},
        {"type": "channel", "id": "channel", "channel_names": list(channel_names)},
    ]
    spacing = {} if card.pixel_size is None else {"unit": "micrometer", "scale": card.pixel_size}
    for axis in "yx":
        size = {"min": MIN_SIDE, "step": 1} if name == "image" else {"tensor_id": "image", "axis_id": axis}
        axes.append({"type": "space", "id": axis, "size": size} | spacing)
    return {
        "id": name,
        "axes": axes,
        "data": {"type": "float32"},
        "test_tensor": _describe_file(directory / f"{name}.npy"),
    }


def _describe_model(card: ModelCard, directory: Path) -> dict[str, Any]:
    """Return the bioimage.io model description of the files in `directory`."""
    citations = ((line, _DOI.search(line)) for line in (*card.credits, *_METHOD_CITATIONS))
    # Older versions of QuPath's extension read the pixel size from here.
    steps = [{"role": axis, "step": card.pixel_size, "unit": "um"} for axis in "xy"]
    return {
        "type": "model",
        "format_version": _FORMAT_VERSION,
        "id": re.sub(r"[^a-z0-9_-]", "_", card.name.lower()),  # deepImageJ does not list a model without one
        "name": card.name,
        "description": "Instance segmentation by a Contour Proposal Network, from raw pixels to labels.",
        "authors": [{"name": name} for name in card.authors],
        "license": card.license,
        "cite": [{"text": line, "doi": doi[0]} for line, doi in citations if doi],
        "tags": ["instance-segmentation", "2d", "cpn"],
        "documentation": f"{card.name}_README.md",
        "covers": ["cover.png"],
        "inputs": [_describe_tensor("image", card.channel_names, card, directory)],
        "outputs": [_describe_tensor("labels", ["labels"], card, directory)],
        "weights": {
            "torchscript": _describe_file(directory / "instanseg.pt")
            | {"pytorch_version": torch.__version__.partition("+")[0]},
            "onnx": _describe_file(directory / "model.onnx") | {"opset_version": _OPSET, "parent": "torchscript"},
        },
        "config": {} if card.pixel_size is None else {"qupath": {"axes": steps}},
    }


def _write_zip(directory: Path, path: Path) -> None:
    """Zip a package and validate it with bioimageio.spec, whose own writer would upgrade the format version."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as package:
        for file in sorted(directory.iterdir()):
            package.write(file, file.name)
    for description_path in sorted(directory.glob("*.yaml")):
        loaded_description = load_description(description_path)
        if isinstance(loaded_description, InvalidDescr):
            error = loaded_description.validation_summary.errors[0]
            raise InputError(
                f"bioimage.io rejects the package's {'.'.join(map(str, error.loc))} ({error.msg:.200}). Change it."
            )


def _read_sample(model: LoadedModel, field: FieldOfView | None, options: Options) -> _SampleImage:
    """Return the centre of the user's image at the scale that prediction selects, or synthetic cells if `field` is
    None.
    """
    if field is None:
        model = replace(model, metadata=model.metadata.replace_fields(auto_diameter=False, channels=None, axes=None))
    segmenter, cells = Segmenter([model], options), synthetic_cells(0, _SYNTHETIC_SIDE)[0]
    stack = open_stack(cells if field is None else field, segmenter.read_options, segmenter.in_channels)
    if options.pixel_size is not None:
        stack = stack.with_pixel_size(options.pixel_size)
    image = stack.get_plane(stack.frames // 2, stack.depth // 2)
    prepared, metadata = prepare_input(segmenter, image), model.metadata
    pixel_size = None if image.pixel_size is None else math.sqrt(math.prod(image.pixel_size))
    if field is not None:
        if min(image.size) < MIN_SIDE:
            raise InputError(f"{image.path}: a sample needs sides of {MIN_SIDE} px or more. Use a larger one.")
        if options.pixel_size and pixel_size and not math.isclose(pixel_size, options.pixel_size, rel_tol=0.01):
            raise InputError(f"{image.path}: states {pixel_size:.4g} microns per pixel. Omit --pixel-size.")
        if has_group(prepared.channels):
            raise InputError(
                f"{image.path}: the model gets {format_channels(image, prepared.channels)}, but a bioimage.io package "
                "cannot combine channels. Export to ONNX, or select one channel per input with --set channels=..."
            )
        channels = flatten_channels(prepared.channels)
        window = Window.from_centre(image.size, max(round(_SAMPLE_SIDE / prepared.scale), MIN_SIDE))
        pixels, is_rgb = image.read(window)[..., channels], image.is_rgb and len(channels) == 3
        names = image.channel_names and [image.channel_names[channel] for channel in channels]
        return _SampleImage(pixels, is_rgb, names or None, prepared.scale, pixel_size)

    if pixel_size is None and options.diameter is None:
        pixel_size = metadata.pixel_size
    zoom = (metadata.diameter or _SYNTHETIC_DIAMETER) / _SYNTHETIC_DIAMETER / prepared.scale
    side = max(round(_SYNTHETIC_SIDE * zoom), MIN_SIDE)
    channel_count = min(metadata.trained_channels or segmenter.in_channels, segmenter.in_channels)
    names = metadata.channel_names if len(metadata.channel_names or ()) == channel_count else None
    pixels = cv2.resize(cells, (side, side))[..., None].repeat(channel_count, 2)
    return _SampleImage(pixels, channel_count == 3 and names is None, names, prepared.scale, pixel_size)


def _predict_reference_labels(model: LoadedModel, sample: _SampleImage, channel_names: Sequence[str]) -> np.ndarray:
    planes = open_stack(sample.pixels, ReadOptions(axes="YXC")).planes
    image = Stack(replace(planes, raw=replace(planes.raw, channel_names=tuple(channel_names)))).get_plane()
    method, channels = model.metadata.data_norm_method or "cstm", list(range(image.channel_count))
    normalised = NormalisedPlane.from_image(image, method, [*channels], model.detector.in_channels).read()
    return segment_array(model, normalised, sample.scale).render_labels(Window.from_size(image.size))


def _build_model_card(
    path: Path, metadata: ModelMetadata, sample: _SampleImage, authors: Sequence[str], license: str
) -> ModelCard:
    channel_count = sample.pixels.shape[2]
    default_names = (
        ["red", "green", "blue"] if sample.is_rgb else [f"channel {index + 1}" for index in range(channel_count)]
    )
    if len(roles := metadata.channel_roles or ()) == channel_count:
        default_names = list(roles)
    return ModelCard(
        name="cpn-" + re.sub(r"[^A-Za-z0-9_+-]+", "_", path.stem).removeprefix("cpn-")[:60].ljust(1, "_"),
        authors=authors,
        license=license,
        credits=metadata.credits or [],
        channel_names=sample.channel_names or default_names,
        pixel_size=sample.pixel_size,
        diameter=None if metadata.diameter is None else metadata.diameter / sample.scale,
    )


def write_package(
    source: Path, path: Path, field: FieldOfView | None, options: Options, authors: Sequence[str], license: str
) -> None:
    """Write the model file `source` as a package, for images like `field` and with these `options`."""
    stored = read_model(source)
    metadata = stored.metadata
    if not stored.architecture.pixel_head:
        raise InputError(
            f"{source}: has no pixel head, and only that can give labels inside another program. Train with "
            '"pixel_head": true, or predict with cpn and --format rois,geojson for Fiji and QuPath.'
        )
    if not metadata.thresholds.finish:
        log.warning(
            "This model predicts with its contours, but a package uses its pixel head. Its results will differ."
        )
    if source == resolve_model_path("nuclei"):
        metadata = metadata.replace_fields(credits=_NUCLEI_CREDITS)
    network = build_inference_network(stored, source)
    model = LoadedModel(TorchDetector(network, torch.device("cpu")), metadata)
    sample = _read_sample(model, field, options)
    card = _build_model_card(path, metadata, sample, authors, license)
    expected = _predict_reference_labels(model, sample, card.channel_names)
    graph = LabelGraph(network, metadata, sample.scale, sample.pixels.shape[2], sample.is_rgb)
    image = sample.pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        _trace_graph(graph, directory, stored.architecture.name)
        labels = _run_graph(directory / "model.onnx", image, stored.architecture.name)
        if not labels.any():
            raise InputError(
                f"{source}: finds no objects in {'generated cells' if field is None else field.path}, so the package "
                "would have no test. Pass --sample with a typical image that has objects at its centre."
            )
        agreement = _compute_f1(expected, labels[0, 0].astype(np.int32))
        np.save(directory / "image.npy", image)
        np.save(directory / "labels.npy", labels)
        (directory / f"{card.name}_README.md").write_text(_render_readme(card, agreement), encoding="utf-8")
        _write_cover(directory / "cover.png", sample, labels[0, 0])
        # QuPath reads the pixel size from the output axes' `scale`, which deepImageJ takes for a resize factor.
        # QuPath prefers model.yaml to rdf.yaml, and deepImageJ reads only rdf.yaml.
        write_yaml(_describe_model(replace(card, pixel_size=None), directory), directory / "rdf.yaml")
        write_yaml(_describe_model(card, directory), directory / "model.yaml")
        _write_zip(directory, path)
    log.info("It takes %s. %s", _describe_channels(card), _describe_object_size(card))
    log.info("On the %d objects of its test image, it agrees with cpn to an F1 of %.3f.", expected.max(), agreement)
    if agreement < 0.95:
        log.warning("The package differs from cpn predict. Check its labels on your images.")
    if card.pixel_size is None:
        log.warning("The package states no pixel size, so QuPath would resample to 1 micron. For it, add --pixel-size.")
