"""The schedule keys, with one class per section of docs/schedule.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from cpn.config.types import (
    Axes,
    Channels,
    ClassSpec,
    Deviations,
    Features,
    Fraction,
    FractionPair,
    LossWeights,
    Means,
    NonNegativeFloat,
    NonNegativeInt,
    NormalDistribution,
    Normalisation,
    Pattern,
    PositiveFloat,
    PositiveInt,
    ProperFraction,
    Scale,
    Size,
    Sources,
    StrictModel,
)

SCORE_LOSSES = ("bce", "ce", "focal", "tversky", "focal-tversky")


class ReadOptions(StrictModel):
    """Reading files"""

    channels: Channels | None = None
    """The channels to use, in order, as indices from 0 or as names from the file. `null` uses all channels. An
    inner list is [combined into one input](prediction.md#marker-panels)."""
    axes: Axes | None = None
    """The axis order of images with more than two axes, such as `"CYX"`. It overrides the file's metadata."""
    stack: Literal["max", "mean"] | NonNegativeInt | None = None
    """Reduces a Z or time stack to one image: `max`, `mean` or a plane index. `null` rejects stacks."""
    series: NonNegativeInt | None = None
    """The index, from 0, of the position, scene or series to read from a file that contains several."""
    level: NonNegativeInt = 0
    """The pyramid level to read. Level 0 has the highest resolution."""
    split_labels: bool | None = None
    """For masks with few values: `true` splits connected components, `false` keeps the ids, `null` rejects them."""

    def __repr_name__(self) -> str:
        """Return the class name for `repr`. The files of `cpn prepare` store a digest of it, so it must not change."""
        return "Reading" if type(self) is ReadOptions else type(self).__name__


class Data(ReadOptions):
    """Data"""

    data: Sources | None = None
    """The data sources to use instead of the layout of the input directory."""
    pattern: Pattern | None = None
    """Joins [files with one channel, plane or frame each](data.md#a-file-for-each-channel) into one image."""
    neurips_reps: PositiveInt = 1
    """The number of times that `neurips_data` is repeated per epoch."""
    pseudo_labels: str | None = None
    """A directory or glob of pseudo-label files to add to the training data."""
    pseudo_labels_num: PositiveInt | None = None
    """The number of pseudo-label files that are sampled per epoch. `null` uses all of them."""
    pseudo_fg_score: Fraction = 0.9
    """A pseudo-labelled object trains the score only if the teacher's score is at least this value."""
    pseudo_bg_score: Fraction = 0.1
    """Pseudo-labelled background trains the score only where the teacher's score is at most this value."""
    pseudo_min_uncertainty: Fraction = 0.5
    """Pseudo-labels train shapes only where the student's uncertainty exceeds this value on all four box sides."""
    pseudo_uncertainty_margin: Annotated[float, Field(ge=-1, le=1)] = 0.1
    """The student's uncertainty must also exceed the teacher's by at least this margin."""
    val_fraction: ProperFraction = 0.1
    """The fraction of labelled images that is held out if there is no validation set. The count is rounded down."""
    folds: Annotated[PositiveInt, Field(ge=2)] | None = None
    """The number of cross-validation folds into which the labelled training images are split."""
    fold: NonNegativeInt = 0
    """The index, from 0, of the fold that is used for validation."""
    group_pattern: Pattern | None = None
    """A regular expression. Images whose names give the same match (or first group) stay in the same split."""
    split_seed: NonNegativeInt = 0
    """The seed of the split. It is separate from `seed`, so that all configs validate on the same images."""
    skip_bad_files: bool = False
    """Skip and count unreadable files instead of stopping the job."""
    cache_gb: NonNegativeFloat | None = None
    """The memory for decoded images, in GB per node. `null` uses a quarter of the free memory."""
    data_norm_method: Normalisation | Literal["auto"] = "cstm"
    """The [method](formats.md#intensities): `centred`, `oriented`, `stained`, `prov`, `cstm`, `rand-mix` or `auto`."""
    aug_plan: Literal["mild", "strong", "tissue"] | None = "mild"
    """The augmentation: `mild`, `strong`, `tissue` (`strong` plus nuclei rendered as in H&E), or `null` for none."""
    aug_probability: Fraction = 1.0
    """A factor on how often `aug_plan` rotates a crop or changes its intensities. It does not affect flips."""
    rescale: Scale | Literal["auto"] = 1.0
    """The factor by which images are resized for training and prediction, or [`auto`](training.md#object-sizes)."""
    diameter: PositiveFloat | Literal["auto"] | None = None
    """Resize each image, also in prediction, to this object diameter, or [`auto`](training.md#object-sizes)."""
    crop_size: Size | Literal["auto"] = Field(default=[256, 256])
    """The `[height, width]` of training crops after rescaling, or [`auto`](training.md#object-sizes)."""
    crop_tries: PositiveInt = 1
    """The number of attempts to sample a crop with an object near its centre. More attempts help on sparse data."""
    dyn_resize_min: PositiveFloat | None = None
    """The minimum object length in pixels after random rescaling, which needs this key or `dyn_resize_max`."""
    dyn_resize_max: PositiveFloat | None = None
    """The maximum object length in pixels after random rescaling."""
    dyn_resize_aspect_std: Fraction = 0.0
    """The amount of random variation in the aspect ratio of rescaled crops."""
    dyn_resize_probability: Fraction = 0.2
    """The fraction of crops that are randomly rescaled."""
    replicate_padding_probability: Fraction = 0.0
    """The fraction of crops in which coarse layers [repeat the edge](training.md#wide-fields) as padding."""
    bg_fg_dists: FractionPair = Field(default=[0.5, 0.75])
    """`[b, f]`: object pixels up to depth b (1 is deepest) are background, from f foreground, and else ignored."""
    shuffle: bool = True
    """Shuffle the training images in each epoch."""
    sampler_seed: NonNegativeInt | None = None
    """The seed of the image order, the crops and the augmentation. `null` selects a random seed."""
    sampler_seed_sync: bool = True
    """Use the same image order on all ranks. With `false`, the order differs between ranks, so shards may overlap."""


class Network(StrictModel):
    """Network"""

    model: str = "CpnResNet18UNet"
    """The name of a `celldetection.models.Cpn*` class."""
    head_form: Literal["published", "fine"] = "published"
    """`published` runs the heads at the encoder's strides, fused with its features. `fine` is as in celldetection."""
    in_channels: PositiveInt = 3
    """The number of input channels. By default that of `channels`; a single channel keeps that of `checkpoint`."""
    classes: PositiveInt = 2
    """The number of classes, including the background. Both 1 and 2 mean a single object class."""
    checkpoint: str | None = None
    """Start from the weights and architecture of this model file, run directory or hosted celldetection model."""
    freeze_encoder: bool = False
    """Keep the encoder's weights and batch statistics fixed."""
    pretrained: bool = False
    """Initialise the encoder with ImageNet weights."""
    encoder_kwargs: dict[str, Any] | None = None
    """The arguments of the encoder, such as `base_channels` of `CpnU22`."""
    backbone_kwargs: dict[str, Any] | None = None
    """The arguments of the backbone, such as a timm `model_name` or `pyr_pool`."""
    image_mean: Means | None = None
    """The per-channel mean that the network subtracts from the normalised image."""
    image_std: Deviations | None = None
    """The per-channel value by which the network divides the image after subtracting `image_mean`."""
    tweaks: dict[str, dict[str, Any]] | None = None
    """Attributes to set on all layers of a class, such as `{"BatchNorm2d": {"momentum": 0.05}}`."""
    decoder_block: str | None = None
    """The block class of a U-Net decoder, such as `ResBlock`."""
    decoder_activation: str | None = None
    """The activation of a U-Net decoder, such as `LeakyReLU`."""
    decoder_group_norm: bool = False
    """Use GroupNorm with 32 groups in the decoder."""
    head_kernel_size: Literal[1, 3, 5, 7] = 7
    """The kernel size of each head's first convolution."""
    head_dropout: ProperFraction = 0.1
    """The probability of channel dropout in the heads."""
    order: Annotated[PositiveInt, Field(le=256)] = 12
    """The Fourier order of the contours. Higher orders represent finer detail."""
    samples: Annotated[PositiveInt, Field(ge=4, le=4096)] = 64
    """The number of points per contour."""
    order_weights: bool = True
    """Give low orders a higher weight in the Fourier loss."""
    contour_features: Features = "1"
    """The backbone level that the score, location, Fourier and uncertainty heads read."""
    contour_head_channels: PositiveInt | None = None
    """The channel count of the score, location, Fourier and uncertainty heads. `null` matches their input."""
    contour_head_stride: PositiveInt = 1
    """The stride of the score, location, Fourier and uncertainty heads."""
    refinement: bool = True
    """Refine contour points with a displacement field."""
    refinement_features: Features = "0"
    """The backbone level that the refinement head reads."""
    refinement_iterations: NonNegativeInt = 4
    """The number of refinement steps."""
    refinement_margin: PositiveFloat = 3.0
    """The maximum displacement per refinement step, in pixels."""
    refinement_buckets: PositiveInt = 1
    """The number of displacement fields. Each one refines a different section of the contour."""
    refinement_head_channels: PositiveInt | None = None
    """The channel count of the refinement head."""
    refinement_head_stride: PositiveInt = 1
    """The stride of the refinement head."""
    refinement_interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The interpolation that upsamples the displacement field to full resolution: `bilinear` or `bicubic`."""
    pixel_head: bool = False
    """Also predict foreground and flows, which [segment objects](training.md#flow-decoding) of any shape."""
    size_head: bool = False
    """Also learn to predict the object size, on crops at a wide range of scales. This requires `diameter`."""
    uncertainty_head: bool = False
    """Predict an uncertainty for each side of an object's box."""
    uncertainty_factor: PositiveFloat = 7.0
    """The box error, in pixels, that corresponds to an uncertainty of 1."""
    uncertainty_nms: bool = False
    """Rank proposals by score times certainty in non-maximum suppression."""
    score_thresh: Fraction = 0.5
    """The minimum score of a proposal. With several classes, the score is the probability of any of them."""
    nms_thresh: Fraction = 0.3
    """The box IoU above which the lower-ranked of two proposals is suppressed."""
    certainty_thresh: Fraction | None = None
    """The minimum mean certainty of a proposal."""


def _validate_score_losses(value: str) -> str:
    names = [name.strip() for name in value.split(",")]
    if not set(names) <= set(SCORE_LOSSES):
        raise ValueError(f"it should be a comma-separated list of {', '.join(SCORE_LOSSES)}")
    return ",".join(names)


class Loss(StrictModel):
    """Loss"""

    proposals_per_image: PositiveInt | None = 512
    """The number of foreground pixels per crop at which the shape heads run. `null` uses all, so shapes vary."""
    contour_start: Literal["first-pixel", "upright"] = "first-pixel"
    """The start point of target contours: `first-pixel` as in celldetection, or `upright`, which is easier to learn."""
    box_confidence: bool = True
    """Use the IoU of the predicted and the true box as the score target of a foreground pixel, instead of 1."""
    loss_weights: LossWeights = LossWeights()
    """The weights of the loss terms. Omitted terms keep their default weight."""
    loss_class_weight: NonNegativeFloat = 30.0
    """The weight of the cross-entropy among the object classes, if `classes` is 3 or more."""
    loss_classification: Annotated[str, AfterValidator(_validate_score_losses)] | None = None
    """Comma-separated losses to average: `bce`, `ce`, `focal`, `tversky`, `focal-tversky`. `null` is cross-entropy."""
    loss_focal_alpha: Fraction = 0.5
    """The weight of the foreground in the focal loss."""
    loss_focal_gamma: NonNegativeFloat = 2.0
    """The exponent of the focal loss."""
    loss_tversky_alpha: NonNegativeFloat = 0.5
    """The weight of false positives in the Tversky loss."""
    loss_tversky_beta: NonNegativeFloat = 0.5
    """The weight of false negatives in the Tversky loss."""
    loss_tversky_gamma: PositiveFloat = 0.75
    """The exponent of the `focal-tversky` loss."""
    loss_regression: Literal["l1", "mse", "smooth-l1"] = "l1"
    """The loss for locations, contours and refined contours: `l1`, `mse` or `smooth-l1`."""
    loss_regression_beta: PositiveFloat = 1.0
    """The error at which `smooth-l1` changes from quadratic to linear."""
    loss_fourier: Literal["l1"] = "l1"
    """The loss for Fourier coefficients. Only `l1` is valid; the key exists for the published schedules."""
    loss_iou: Literal["giou", "iou", "log-giou", "log-iou"] | None = "giou"
    """The loss for box overlap: `giou`, `iou`, `log-giou`, `log-iou`, or `null` for none."""


class Optimisation(StrictModel):
    """Optimisation"""

    auto_plan: bool = False
    """[Select](training.md#the-automatic-plan) the starting model, crop, batch, rate and length unless they are set."""
    seed: NonNegativeInt | None = None
    """The seed of the weights, dropout, a random learning rate and a random sampler seed. `null` selects one."""
    deterministic: bool = False
    """Use deterministic kernels wherever torch has them."""
    epochs: PositiveInt = 100
    """The number of training epochs."""
    steps_per_epoch: PositiveInt | None = None
    """The number of optimiser steps per epoch. `null` means one pass over the data."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps, even if epochs remain."""
    max_minutes: PositiveFloat | None = None
    """The [time limit](training.md#a-time-limit), including start-up and validation. It determines `max_steps`."""
    batch_size: PositiveInt = 8
    """The number of crops per rank and forward pass."""
    global_batch_size: PositiveInt | None = None
    """The number of crops per step over all ranks. It overrides `batch_size`."""
    accumulate: PositiveInt = 1
    """The number of forward passes per optimiser step."""
    lr: PositiveFloat | None = None
    """The learning rate. If it is `null`, the `lr` inside `optimizer` is used, or else the scaled `base_lr`."""
    base_lr: PositiveFloat | NormalDistribution = 0.001
    """The learning rate at a global batch of `base_bs`: a number, or `{"loc", "scale"}` of a normal distribution."""
    base_bs: PositiveInt = 16
    """The global batch size at which the learning rate equals `base_lr`."""
    base_lr_scale: Literal["linear", "sqrt"] = "sqrt"
    """How the learning rate scales with the global batch size: `linear` or `sqrt`."""
    base_lr_sync: bool = True
    """Rank 0 samples the learning rate for all ranks. On several ranks, a random `base_lr` requires `true`."""
    optimizer: ClassSpec = Field(default={"Adam": {}})
    """A `torch.optim` class as `{"Name": {arguments}}`. `Muon` is [cpn's implementation](#optimisers-and-rates)."""
    scheduler: ClassSpec | None = None
    """A `torch.optim.lr_scheduler` class, `WarmupMultiStepLR` or `WarmupDecayLR`, as `{"Name": {arguments}}`."""
    scheduler_on_step: bool = True
    """Advance the scheduler after each step instead of after each epoch."""
    scheduler_milestones_as_fractions: list[Fraction] | None = None
    """The milestones of `WarmupMultiStepLR` or `MultiStepLR`, as fractions of the run."""
    clip_grad_norm: PositiveFloat | None = None
    """Clip gradients to this maximum norm."""
    ema: ProperFraction | None = None
    """The decay of a moving average of the weights. If it is set, the average is validated and saved."""
    amp: bool | Literal["bf16", "fp16"] = True
    """Mixed precision. `true` uses bf16 if the GPU has it, else fp16, and fp32 on CPUs. A name forces that type."""
    gradient_compression: Literal["bf16"] | None = None
    """`bf16` halves the data that ranks exchange, and rounds gradients to 8 significant bits."""
    sync_batch_norm: bool = True
    """Compute the batch normalisation statistics over all ranks."""
    cuda_graph: bool = False
    """Replay the step as [one CUDA graph](cluster.md#cuda-graphs). `auto_plan` selects it on one GPU."""

    @model_validator(mode="after")
    def _check_fixed_shapes(self) -> Self:
        if self.cuda_graph and getattr(self, "proposals_per_image", 1) is None:
            raise ValueError('"cuda_graph" needs fixed shapes, so "proposals_per_image" must be a number')
        return self


class Runtime(StrictModel):
    """Validation, saving and monitoring"""

    val_frequency: PositiveInt = 1
    """The number of epochs between validations. The last epoch is always validated."""
    val_max_images: PositiveInt | None = None
    """The maximum number of validation images, and of test images, to score. They are spread evenly by name."""
    val_max_size: PositiveInt | None = 4096
    """Larger images are scored only in their central square of this side length, in pixels."""
    tune_thresholds: bool = True
    """Tune the thresholds on the validation images, or else on training images, and store them with the model."""
    save_frequency: PositiveInt | None = None
    """The number of epochs between the model files `<model>_epoch_NNN.pt`."""
    save_min_epoch: NonNegativeInt = 0
    """The first epoch at which `save_frequency` writes a model file."""
    checkpoint_minutes: NonNegativeFloat = 5.0
    """The maximum time between writes of `last.pt`. It is also written after each epoch if the disk is fast enough."""
    max_skipped_steps: PositiveInt = 10
    """Stop the run after this many consecutive steps with non-finite gradients."""
    stall_minutes: PositiveFloat | None = 30.0
    """Stop the job and print stack traces if a rank makes no progress for this many minutes."""
    log_frequency: PositiveInt = 10
    """The number of steps per point of the TensorBoard curves."""
    writer_kwargs: dict[str, Any] | None = Field(default={})
    """The arguments of `SummaryWriter`. `null` disables TensorBoard."""
    clearml_project: Annotated[str, Field(min_length=1)] | None = None
    """Report the run to this [ClearML](training.md#clearml) project."""
    show_progress: bool = True
    """Show a progress bar on a terminal, or print a line every 30 seconds in a log."""
    show_gpu_stats: bool = False
    """Add GPU utilisation and memory to the progress display."""
    compile: bool = False
    """Compile the backbone and the dense heads with `torch.compile`."""
    pin_memory: bool = True
    """Load batches into pinned memory when training on a GPU."""
    prefetch_factor: PositiveInt = 2
    """The number of batches that each loader worker prepares in advance."""
    bucket_cap_mb: PositiveFloat = 25.0
    """The size of DDP's gradient buckets. With one bucket or `cuda_graph`, averaging follows the backward pass."""
    find_unused_parameters: bool = False
    """The DDP option of this name. Parameters that never receive a gradient are detected without it."""
