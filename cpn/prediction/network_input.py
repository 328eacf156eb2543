"""The one step that makes estimates for an image: it completes the experiment's `Preprocessing`, and applies it."""

from dataclasses import replace
from functools import partial

from cpn.io.images.stack import Image, Stack
from cpn.measurement.preprocessing import (
    NO_EXPERIMENT,
    NetworkInput,
    Preprocessing,
    ScaleSelection,
    select_representative_plane,
)
from cpn.prediction.cell_scale import estimate_cell_diameter
from cpn.prediction.channel_selection import select_channels
from cpn.prediction.first_pass import FirstPass
from cpn.prediction.scale import (
    check_shared_scale,
    compute_scale_factor,
    get_initial_scale,
    select_scale,
    should_estimate_scale,
)
from cpn.prediction.segmenter import Segmenter
from cpn.transforms.blur import Blur, apply_blur, select_blur
from cpn.transforms.channels import ChannelSelection
from cpn.transforms.normalisation import NormalisedPlane
from cpn.utils.channel_lists import flatten_channels


def _should_smooth(segmenter: Segmenter) -> bool:
    """Return whether noisy stacks are smoothed. That raises the 3D F1 of the built-in nucleus models, but lowers the F1
    on membranes, and that of a model that was trained on noisy planes.
    """
    model = segmenter.models[0]
    return segmenter.options.z == "stitch" and model.is_built_in and model.metadata.channel_roles == ["nuclei"]


def normalise_input(
    segmenter: Segmenter,
    pixels: Image | Stack,
    preprocessing: Preprocessing,
    selections: list[ChannelSelection] | None = None,
) -> NetworkInput:
    """Select the blur, the normalisation, and the channels unless `selections` has those of each model.

    The statistics of a stack apply to all its planes.
    """
    plane = select_representative_plane(pixels) if isinstance(pixels, Stack) else pixels
    is_user_specified = segmenter.options.channels is not None
    selections = selections or [
        segmenter.fixed_selection or select_channels(model, plane, is_user_specified, preprocessing.channel_features)
        for model in segmenter.models
    ]
    blur = Blur()
    if isinstance(pixels, Stack) and _should_smooth(segmenter):
        blur = select_blur(pixels, flatten_channels(selections[0].inputs))
        pixels = apply_blur(pixels, blur)
        plane = select_representative_plane(pixels) if blur else plane
    normalised = [
        NormalisedPlane.from_channels(
            pixels, model.metadata.data_norm_method or "cstm", selection.inputs, model.detector.in_channels
        ).with_plane(plane)
        for model, selection in zip(segmenter.models, selections, strict=True)
    ]
    return NetworkInput(preprocessing, selections, blur, normalised)


def prepare_nuclei(
    segmenter: Segmenter, pixels: Image | Stack, network_input: NetworkInput, first_pass: FirstPass | None = None
) -> NetworkInput:
    """Add the input of the nucleus model, with its scale, if the cells of `pixels` are segmented with their nuclei."""
    segmenter = segmenter.with_options(segmenter.options.convert_to_pixels(pixels))
    if (nuclear_segmenter := segmenter.create_nuclear_segmenter(network_input.channel_selections[0])) is None:
        return network_input
    shared_scale = None if segmenter.options.nuclear_diameter else network_input.preprocessing.nuclear_scale
    nuclei = prepare_input(nuclear_segmenter, pixels, Preprocessing(scale=shared_scale), first_pass)
    preprocessing = replace(network_input.preprocessing, nuclear_scale=nuclei.scale_selection)
    return replace(network_input, preprocessing=preprocessing, nuclei=nuclei)


def restore_input(
    segmenter: Segmenter, pixels: Stack, preprocessing: Preprocessing, selections: list[ChannelSelection]
) -> NetworkInput:
    """Return the network input of `pixels` from the results of a previous `prepare_input`, without any network."""
    network_input = normalise_input(segmenter, pixels, preprocessing, selections)
    if (nuclear_segmenter := segmenter.create_nuclear_segmenter(network_input.channel_selections[0])) is None:
        return network_input
    nuclei = normalise_input(nuclear_segmenter, pixels, Preprocessing(scale=preprocessing.nuclear_scale))
    return replace(network_input, nuclei=nuclei)


def prepare_input(
    segmenter: Segmenter,
    pixels: Image | Stack,
    experiment: Preprocessing = NO_EXPERIMENT,
    first_pass: FirstPass | None = None,
) -> NetworkInput:
    """Return the network input of `pixels`, at the scale of their `experiment` unless it would lose their objects.

    Pass `first_pass` for a single plane that is segmented next: the scale of a small one then comes from that pass.
    If cells are segmented with their nuclei, it is the pass of the nucleus model.
    """
    network_input = prepare_nuclei(segmenter, pixels, normalise_input(segmenter, pixels, experiment), first_pass)
    models, options = segmenter.models, segmenter.options.convert_to_pixels(pixels)
    plane, scale = network_input.normalised[0], experiment.scale
    if segmenter.nuclei_per_cell == "one" and network_input.nuclei and should_estimate_scale(models[0], options):
        # Cells leave the scale of their experiment only if their nuclei do.
        if scale is not None and network_input.nuclei.scale_selection.reason != "image":
            return network_input
        if diameter := estimate_cell_diameter(segmenter, network_input, first_pass.decoded if first_pass else None):
            initial_scale = get_initial_scale(models, options, pixels.pixel_size)
            scale = ScaleSelection(compute_scale_factor(models[0], options, diameter, initial_scale), "image")
    estimate_whole_image = (
        partial(first_pass.estimate_diameter, models[0], plane.read, pixels.size)
        if first_pass and not network_input.nuclei
        else None
    )
    if scale is None:
        scale = select_scale(models, options, plane.read, pixels.size, pixels.pixel_size, estimate_whole_image)
    elif scale.reason == "experiment" and not plane.quality.is_empty:
        scale = check_shared_scale(
            models, options, plane.read, pixels.size, pixels.pixel_size, scale, estimate_whole_image
        )
    return replace(network_input, preprocessing=replace(network_input.preprocessing, scale=scale))
