"""Optimisers and learning-rate schedules by name, and Muon (Jordan et al., 2024) for convolutions.

The updates read no value from the host, so that a CUDA graph or an XLA program can capture them. torch's fused Adam
takes its betas as Python floats, which a scheduler changes at every step. torch's Muon accepts only matrices and cannot
skip a step.
"""

import inspect
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from cpn.config.settings import ResolvedConfig, reject_unknown_names
from cpn.distributed.accelerators import disable_tf32, get_accelerator
from cpn.models.network import SCORE_LAYER_NAME, get_score_layer
from cpn.training.schedulers import WarmupDecayLR, WarmupMultiStepLR
from cpn.utils.errors import InputError, format_suggestion, summarize_error

#: A kernel with fewer rows or columns gains nothing from Muon, and takes AdamW's step.
_MIN_KERNEL_DIMENSION = 8
#: Smaller Gram matrices are padded to this size, so that they can be batched.
_MIN_GRAM_SIZE = 32
#: The Newton-Schulz step is X <- (A + B G + C G G) X, where G is the Gram matrix of X's rows.
_A, _B, _C = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 5

#: The exceptions that torch's optimisers and schedulers raise for invalid arguments.
_ARGUMENT_ERRORS = (TypeError, ValueError, RuntimeError, LookupError, ArithmeticError, AssertionError)


class PackedTensors:
    """Many tensors in one buffer, so that one operator processes them all.

    `flat` is the buffer, initially zero. `views` are its slices, with the shapes and strides of `like`. For a single
    tensor, the buffer has its shape and is the only view.
    """

    def __init__(self, like: Sequence[Tensor], dtype: torch.dtype | None = None) -> None:
        if len(like) == 1:
            self.flat = torch.zeros_like(like[0], dtype=dtype)
            self.views = [self.flat]
            return
        *starts, length = itertools.accumulate((tensor.numel() for tensor in like), initial=0)
        self.flat = like[0].new_zeros(length, dtype=dtype)
        self.views = [self.flat.as_strided(t.shape, t.stride(), start) for t, start in zip(like, starts, strict=True)]

    def fill(self, tensors: Sequence[Tensor]) -> Tensor:
        """Copy `tensors` into the buffer, and return `flat`."""
        torch._foreach_copy_(self.views, list(tensors))
        return self.flat

    def fill_with_gradients(self, parameters: Sequence[Tensor]) -> Tensor:
        return self.fill([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])


def group_for_packing(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Split `tensors` into groups that should share a buffer.

    This is one group, unless a compiler fuses the operators anyway and would copy the whole buffer for each write to a
    view. Then each group has one tensor.
    """
    if tensors and not get_accelerator(tensors[0].device).compiles_steps:
        return [list(tensors)]
    return [[tensor] for tensor in tensors]


class DeviceHyperparameters:
    """The learning rate and the betas of a parameter group, as scalars on the device."""

    def __init__(self, group: dict[str, Any]) -> None:
        self.group = group
        self.lr, self.beta1, self.beta2 = (group["params"][0].new_zeros(()) for _ in range(3))

    def copy_from_group(self) -> None:
        """Copy the values that a scheduler has set in the parameter group to the device."""
        values = self.group["lr"], *self.group["betas"]
        for scalar, value in zip((self.lr, self.beta1, self.beta2), values, strict=True):
            get_accelerator(scalar.device).assign_scalar(scalar, value)


class PackedUpdate:
    """Updates some parameters of one optimiser group.

    Their entries in the optimiser's state become views of packed buffers, so the state dict has the format of torch's
    optimisers.
    """

    def __init__(
        self, optimiser: Optimizer, hyperparameters: DeviceHyperparameters, parameters: Sequence[Tensor]
    ) -> None:
        self.state, self.parameters = optimiser.state, list(parameters)
        self.hyperparameters, self.group = hyperparameters, hyperparameters.group
        self.lr, self.beta1, self.beta2 = hyperparameters.lr, hyperparameters.beta1, hyperparameters.beta2
        self.workspace = PackedTensors(parameters)
        self.momentum = self._pack_state("exp_avg", PackedTensors(parameters))

    def _pack_state(self, name: str, packed: PackedTensors) -> Tensor:
        for parameter, view in zip(self.parameters, packed.views, strict=True):
            if name in self.state[parameter]:
                view.copy_(self.state[parameter][name])
            self.state[parameter][name] = view
        return packed.flat

    def _update_parameters(self, lr: Tensor, decay: float) -> None:
        """Apply weight decay, and subtract `lr` times the direction in `workspace` from the parameters."""
        if decay:
            torch._foreach_mul_(self.parameters, 1 - lr * decay)
        self.workspace.flat.mul_(lr)
        torch._foreach_sub_(self.parameters, self.workspace.views)

    def __call__(self, skip: Tensor) -> None:
        """Take one step; call it under `no_grad`. If the Boolean scalar `skip` is true, nothing changes."""
        raise NotImplementedError


class AdamUpdate(PackedUpdate):
    def __init__(
        self, optimiser: Optimizer, hyperparameters: DeviceHyperparameters, parameters: Sequence[Tensor]
    ) -> None:
        super().__init__(optimiser, hyperparameters, parameters)
        self.second_moment = self._pack_state("exp_avg_sq", PackedTensors(parameters))
        self.steps = self._pack_state("step", PackedTensors([self.lr] * len(parameters), torch.float32))

    def __call__(self, skip: Tensor) -> None:
        gradient, decay = self.workspace.fill_with_gradients(self.parameters), self.group["weight_decay"]
        if decay and not self.group.get("decoupled_weight_decay", True):
            torch._foreach_add_(self.workspace.views, self.parameters, alpha=decay)
            decay = 0.0
        gradient.masked_fill_(skip, 0)
        self.momentum.lerp_(gradient, (1 - self.beta1).masked_fill_(skip, 0))
        self.second_moment.lerp_(gradient.square_(), (1 - self.beta2).masked_fill_(skip, 0))
        step = self.steps.add_(~skip).max().clamp(min=1)
        deviation = (
            torch.div(self.second_moment, 1 - self.beta2**step, out=self.workspace.flat).sqrt_().add_(self.group["eps"])
        )
        torch.div(self.momentum, deviation, out=self.workspace.flat)
        self.workspace.flat.div_(1 - self.beta1**step).masked_fill_(skip, 0)
        self._update_parameters(self.lr.masked_fill(skip, 0), decay)


def compute_orthogonalisers(grams: Tensor) -> Tensor:
    """Return matrices Q that bring the singular values of Q X near 1, given the N x rows x rows Gram matrices of X.

    The steps run on the Gram matrices alone, which for a 3 x 3 kernel are a ninth of the size of X.
    """
    squared_norm = grams.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-24)[:, None, None]
    grams = grams / squared_norm
    product = torch.diag_embed(squared_norm.rsqrt()[:, 0].expand(grams.shape[:2]))
    for step in range(_NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(grams, grams, grams, beta=_B, alpha=_C)
        product = torch.baddbmm(product, polynomial, product, beta=_A)
        if step < _NEWTON_SCHULZ_STEPS - 1:
            half = torch.baddbmm(grams, polynomial, grams, beta=_A)
            grams = torch.baddbmm(half, half, polynomial, beta=_A)
    return product


def _view_as_wide_matrix(kernel: Tensor) -> Tensor:
    """Return a view of `kernel` with no more rows than columns. Input channels and taps keep their memory order."""
    in_memory = kernel if kernel.is_contiguous() else kernel.permute(0, 2, 3, 1)
    matrix = in_memory.view(len(kernel), -1)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


class KernelUpdate(PackedUpdate):
    """Muon's step for convolution kernels. Those with equally many rows are orthogonalised together."""

    def __init__(
        self, optimiser: Optimizer, hyperparameters: DeviceHyperparameters, parameters: Sequence[Tensor]
    ) -> None:
        super().__init__(optimiser, hyperparameters, parameters)
        self.nesterov = PackedTensors(parameters)
        #: Each kernel's momentum and direction as matrices, by the size of their Gram matrix.
        self.matrices: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for source, target in zip(self.nesterov.views, self.workspace.views, strict=True):
            matrix = _view_as_wide_matrix(source)
            self.matrices[max(len(matrix), _MIN_GRAM_SIZE)].append((matrix, _view_as_wide_matrix(target)))
        self.grams = {
            gram_size: self.lr.new_zeros(len(pairs), gram_size, gram_size) for gram_size, pairs in self.matrices.items()
        }
        #: The factors that scale each direction to the typical size of an AdamW step.
        self.step_scales = {
            gram_size: torch.stack([self.lr.new_full((1, 1), 0.2 * math.sqrt(matrix.shape[1])) for matrix, _ in pairs])
            for gram_size, pairs in self.matrices.items()
        }

    def __call__(self, skip: Tensor) -> None:
        gradient = self.nesterov.fill_with_gradients(self.parameters).masked_fill_(skip, 0)
        self.momentum.lerp_(gradient, (1 - self.beta1).masked_fill_(skip, 0))
        gradient.lerp_(self.momentum, self.beta1)
        with disable_tf32():  # in TF32 a Gram matrix gets negative eigenvalues, and the steps diverge
            for gram_size, pairs in self.matrices.items():
                for (matrix, _), gram in zip(pairs, self.grams[gram_size], strict=True):
                    torch.mm(matrix, matrix.T, out=gram[: len(matrix), : len(matrix)])
                factors = compute_orthogonalisers(self.grams[gram_size]) * self.step_scales[gram_size]
                for (matrix, direction), factor in zip(pairs, factors, strict=True):
                    torch.mm(factor[: len(matrix), : len(matrix)], matrix, out=direction)
        self._update_parameters(self.lr.masked_fill(skip, 0), self.group["weight_decay"])


def _is_kernel(parameter: Tensor) -> bool:
    """Return whether Muon updates `parameter`: a kernel that is neither narrow nor 1 x 1, as the output layers are."""
    shape = parameter.shape
    return len(shape) == 4 and shape[2] > 1 and min(shape[0], math.prod(shape[1:])) >= _MIN_KERNEL_DIMENSION


class Muon(Optimizer):
    """Updates kernels with their orthogonalised momentum, and all other parameters with AdamW's step.

    A kernel's update is scaled to the typical size of an AdamW step, so that one learning rate serves both.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas) or min(eps, weight_decay) < 0:
            raise ValueError("expected two betas in [0, 1), and non-negative eps and weight_decay")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def build_updates(self) -> list[PackedUpdate]:
        """Return the updates that together make a step. They are valid until the next `load_state_dict`."""
        updates: list[PackedUpdate] = []
        for group in self.param_groups:
            trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
            kernels, others = [p for p in trainable if _is_kernel(p)], [p for p in trainable if not _is_kernel(p)]
            hyperparameters = DeviceHyperparameters(group)
            updates += [KernelUpdate(self, hyperparameters, pack) for pack in group_for_packing(kernels)]
            updates += [AdamUpdate(self, hyperparameters, pack) for pack in group_for_packing(others)]
        return updates

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for update in self.build_updates():
            update.hyperparameters.copy_from_group()
            update(skip=torch.zeros_like(update.lr, dtype=torch.bool))


def _find_subclasses(module: ModuleType, base: type) -> dict[str, type]:
    subclasses = {name: item for name, item in vars(module).items() if inspect.isclass(item) and issubclass(item, base)}
    return {name: item for name, item in subclasses.items() if item is not base and not name.startswith("_")}


def _instantiate_class(
    key: str,
    classes: dict[str, type],
    name: str,
    first_argument: Any,
    arguments: dict[str, Any],
    defaults: dict[str, Any],
) -> Any:
    """Instantiate the class `name` with `arguments` and those `defaults` that it accepts."""
    if name not in classes:
        raise InputError(
            f'"{key}": there is no "{name}".{format_suggestion(name, classes)} Known: {", ".join(sorted(classes))}.'
        )
    parameter_names = list(inspect.signature(classes[name]).parameters)[1:]
    reject_unknown_names(arguments, parameter_names, f'"{key}": {name}', "argument")
    try:
        return classes[name](first_argument, **{k: v for k, v in defaults.items() if k in parameter_names} | arguments)
    except _ARGUMENT_ERRORS as error:
        raise InputError(f'"{key}": {name} rejects its arguments ({summarize_error(error)}). Correct them.') from None


def make_optimiser(parameters: list[nn.Parameter], config: ResolvedConfig) -> Optimizer:
    ((name, arguments),) = config.optimizer.items()
    classes = {k: v for k, v in _find_subclasses(torch.optim, Optimizer).items() if k not in ("LBFGS", "SparseAdam")}
    classes["Muon"] = Muon
    accelerator = get_accelerator(parameters[0].device)
    fused = name in accelerator.fused_optimisers and not arguments.get("foreach")
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    optimiser = _instantiate_class(
        "optimizer", classes, name, parameters, arguments | {"lr": config.lr}, {"fused": True} if fused else {}
    )
    if name == "SGD" and fused and arguments.get("momentum"):
        for parameter in parameters:  # a skipped first step would leave these uninitialised
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    if config.cuda_graph or accelerator.compiles_steps:
        _require_capturable(optimiser)
    return optimiser


CAPTURABLE_OPTIMISERS = {"Adam": torch.optim.Adam, "AdamW": torch.optim.AdamW, "Muon": Muon}


def has_capturable_arguments(arguments: Mapping[str, Any]) -> bool:
    return not (arguments.get("amsgrad") or arguments.get("maximize"))


def _require_capturable(optimiser: Optimizer) -> None:
    is_variant = not all(map(has_capturable_arguments, optimiser.param_groups))
    if is_variant or type(optimiser) not in CAPTURABLE_OPTIMISERS.values():
        raise InputError(
            '"cuda_graph" and --device xla need the "optimizer" Adam, AdamW or Muon, without "amsgrad" or "maximize". '
            "Choose one of those."
        )


def _build_packed_updates(optimiser: Optimizer, capturable: bool) -> list[PackedUpdate]:
    """Return the updates that replace `optimiser.step`, or an empty list if that method can be used."""
    if isinstance(optimiser, Muon):
        return optimiser.build_updates()
    if not capturable:
        return []
    _require_capturable(optimiser)
    return [
        AdamUpdate(optimiser, hyperparameters, pack)
        for hyperparameters in map(DeviceHyperparameters, optimiser.param_groups)
        for pack in group_for_packing(
            [parameter for parameter in hyperparameters.group["params"] if parameter.requires_grad]
        )
    ]


def _avoid_empty_phases(arguments: dict[str, Any], length: int) -> dict[str, Any]:
    """Adjust `pct_start` if the warm-up is exactly one step or the whole run, where OneCycleLR divides by zero."""
    fraction = arguments.get("pct_start", 0.3)
    if isinstance(fraction, float) and 1 in (fraction, fraction * length):
        return arguments | {"pct_start": fraction - 1e-9}
    return arguments


def make_scheduler(optimiser: Optimizer, config: ResolvedConfig, length: int) -> Any:
    """Build the config's scheduler, which will be stepped `length` times.

    Its length and its peak learning rate default to those of the run.
    """
    if config.scheduler is None:
        return None
    ((name, arguments),) = config.scheduler.items()
    defaults: dict[str, Any] = {"total_steps": length, "T_max": length, "max_lr": config.lr, "mode": "max"}
    if name == "OneCycleLR" and "steps_per_epoch" in arguments:
        del defaults["total_steps"]
    if name == "OneCycleLR":
        arguments = _avoid_empty_phases(arguments, length)
    if name != "ReduceLROnPlateau":
        del defaults["mode"]
    if name == "PolynomialLR":
        defaults["total_iters"] = length
    if config.scheduler_milestones_as_fractions is not None:
        if "milestones" in arguments:
            raise InputError('Set "milestones" in "scheduler" or "scheduler_milestones_as_fractions", not both.')
        defaults["milestones"] = [round(fraction * length) for fraction in config.scheduler_milestones_as_fractions]
    classes = _find_subclasses(lr_scheduler, lr_scheduler.LRScheduler)
    classes |= {"WarmupMultiStepLR": WarmupMultiStepLR, "WarmupDecayLR": WarmupDecayLR}
    scheduler = _instantiate_class("scheduler", classes, name, optimiser, arguments, defaults)
    if getattr(scheduler, "total_steps", length) < length:
        raise InputError(f'"scheduler": {name} would end before the run\'s {length} steps. Omit its length.')
    return scheduler


#: The learning rate of a reinitialised class layer is this value divided by its input channel count, and at most
#: `_MAX_CLASS_LR_FACTOR` times the run's. At the rate of a short fine-tuning run, its weights would stay near zero.
_CLASS_LAYER_LR, _MAX_CLASS_LR_FACTOR = 1.5, 30.0


def get_lr_factors(
    model: nn.Module, reinitialised_layers: Collection[str], optimiser: Optimizer
) -> dict[Tensor, float]:
    """Return the learning-rate factors of the class layer's parameters, if a checkpoint had no weights for them.

    They apply only to optimisers like Adam, whose step size does not depend on the gradient's magnitude.
    """
    layer = get_score_layer(model)
    if SCORE_LAYER_NAME not in reinitialised_layers or layer.out_channels == 1 or "betas" not in optimiser.defaults:
        return {}
    lr = max(float(group["lr"]) for group in optimiser.param_groups)
    factor = _CLASS_LAYER_LR / max(layer.in_channels * lr, _CLASS_LAYER_LR / _MAX_CLASS_LR_FACTOR)
    return dict.fromkeys(layer.parameters(), factor) if factor > 1 else {}


class ScheduledOptimiser:
    """Steps an optimiser, and its scheduler after each step or epoch."""

    def __init__(
        self,
        optimiser: Optimizer,
        build_scheduler: Callable[[Optimizer, int], Any],
        on_step: bool,
        length: int,
        lr_factors: Mapping[Tensor, float] | None = None,
    ) -> None:
        """Build the scheduler. `lr_factors` scale the updates of single parameters.

        Unlike a parameter group, such a factor changes neither the scheduler's arguments nor the optimiser's state.
        """
        self._lr_factors = lr_factors or {}
        self.optimiser, self.on_step, self.length = optimiser, on_step, length
        self.scheduler = build_scheduler(optimiser, length)
        self.is_metric_driven = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        self.scheduler_steps = 0
        self._updates: list[PackedUpdate] = []

    @property
    def lr(self) -> float:
        return float(self.optimiser.param_groups[0]["lr"])

    @property
    def has_variable_length(self) -> bool:
        return self.on_step and isinstance(self.scheduler, WarmupDecayLR)

    def set_length(self, length: int) -> None:
        self.length = length
        self.scheduler.set_total_steps(length)

    def prepare_step(self, capturable: bool) -> None:
        """Run the host-side part of the next `step`. With `capturable`, that step reads no host value."""
        self._updates = self._updates or _build_packed_updates(self.optimiser, capturable)
        for hyperparameters in dict.fromkeys(update.hyperparameters for update in self._updates):
            hyperparameters.copy_from_group()

    def step(self, skip: Tensor) -> None:
        """Update the parameters, unless the Boolean scalar `skip` is true."""
        optimiser: Any = self.optimiser
        previous_values = [parameter.detach().clone() for parameter in self._lr_factors]
        if self._updates:
            for update in self._updates:
                update(skip)
        elif optimiser.defaults.get("fused"):
            optimiser.grad_scale, optimiser.found_inf = None, skip.float()  # the protocol of torch's GradScaler
            optimiser.step()
        elif not skip:
            optimiser.step()
        for (parameter, factor), previous in zip(self._lr_factors.items(), previous_values, strict=True):
            parameter.detach().lerp_(previous, 1 - factor)

    def _advance_schedule(self) -> None:
        self.scheduler_steps += 1
        if self.scheduler is not None and not self.is_metric_driven:
            self._step_scheduler()

    def _step_scheduler(self, *metric: float) -> None:
        try:
            # torch warns if `optimiser.step` was skipped or replaced.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self.scheduler.step(*metric)
        except _ARGUMENT_ERRORS as error:
            name = type(self.scheduler).__name__
            raise InputError(
                f'"scheduler": {name} fails when it is stepped ({summarize_error(error)}). Correct its arguments, and '
                "start a new run."
            ) from error

    def on_step_end(self) -> None:
        if self.on_step:
            self._advance_schedule()

    def on_epoch_end(self, loss: float | None, f1: float | None) -> None:
        if not self.on_step:
            self._advance_schedule()
        if self.is_metric_driven and (metric := f1 if self.scheduler.mode == "max" else loss) is not None:
            self._step_scheduler(metric)

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {
            "optimizer": self.optimiser.state_dict(),
            "scheduler": scheduler,
            "ticks": self.scheduler_steps,
            "length": self.length,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state. If the run was made longer, the scheduler follows the curve of the new length."""
        self._updates = []
        if state["length"] != self.length and not self.is_metric_driven:
            for _ in range(state["ticks"]):
                self._advance_schedule()
            groups = self.optimiser.state_dict()["param_groups"]
        else:
            self.scheduler_steps = state["ticks"]
            if self.scheduler is not None:
                self.scheduler.load_state_dict(state["scheduler"])
            # The run may have begun on a device that has other fused kernels.
            kernels = {key: value for key, value in self.optimiser.defaults.items() if key == "fused"}
            groups = [group | kernels for group in state["optimizer"]["param_groups"]]
        self.optimiser.load_state_dict(state["optimizer"] | {"param_groups": groups})
