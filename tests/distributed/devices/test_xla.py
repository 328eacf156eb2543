"""`--device xla` on two XLA CPU devices. `make xla` creates the environment and runs these tests."""

import sys
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_CONFIG, read_csv_rows, run_command
from step_helpers import ALL_STEP_OPTIONS, compute_gradients

import cpn
from cpn.distributed import accelerators
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator

needs_xla = pytest.mark.skipif(
    find_spec("torch_xla") is None, reason="`make xla` creates an environment with torch_xla"
)


@pytest.fixture
def device():
    device = accelerators.initialize_xla(Communicator(), "auto")
    assert get_accelerator(device).device_count == 2, "set PJRT_DEVICE=CPU and CPU_NUM_DEVICES=2"
    return device


def count_compilations():
    from torch_xla.debug import metrics

    return (metrics.metric_data("CompileTime") or [0])[0]


def list_host_operators():
    from torch_xla.debug import metrics

    return [name for name in metrics.counter_names() if name.startswith("aten::")]


def test_missing_torch_xla_gives_installation_instructions(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", None)
    assert "make xla" in cli("train", "-s", tiny, "-o", tmp_path / "out", "-d", "xla", status=2)
    assert not list(tmp_path.rglob("run.json"))


def test_several_ranks_and_prediction_are_rejected():
    world = Communicator()
    world.size = 2
    with pytest.raises(cpn.InputError, match="several hosts"):
        accelerators.initialize_xla(world, "auto")
    with pytest.raises(cpn.InputError, match="for training, xla"):
        cpn.Predictor("nuclei", "xla")


@needs_xla
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cuda_graph", True),
        ("compile", True),
        ("proposals_per_image", None),
        ("amp", "fp16"),
        ("global_batch_size", 3),
        ("optimizer", "SGD"),
    ],
)
def test_unsupported_settings_are_rejected_before_training(tmp_path, key, value):
    with pytest.raises(cpn.InputError, match=key.removeprefix("global_")):
        cpn.train(TINY_CONFIG | {key: value}, output_path=tmp_path, device="xla")
    assert not list(tmp_path.rglob("run.json"))


@needs_xla
def test_each_device_holds_its_shard_of_a_batch(device):
    import torch_xla

    images = torch.arange(8.0).view(4, 2)
    sharded = get_accelerator(device).move_batch({"image": images})["image"]
    shards = [shard for shard, _ in torch_xla._XLAC._get_local_shards([sharded])[0]]
    torch.testing.assert_close(shards, list(images.chunk(2)))


@needs_xla
@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2, "mode": "nearest"},
        {"size": (7, 13), "mode": "nearest"},
        {"size": (10, 12), "mode": "bilinear"},
        {"size": (9, 4), "mode": "bilinear", "align_corners": True},
        {"size": (3, 4), "mode": "area"},
    ],
)
def test_resizing_matches_torch_in_both_passes_and_stays_on_the_device(device, options):
    results, x = [], torch.randn(2, 3, 5, 6)
    for inputs in (x.clone(), x.to(device)):
        resized = F.interpolate(inputs.requires_grad_(), **options)
        resized.square().sum().backward()
        results.append([resized.cpu(), inputs.grad.cpu()])
    torch.testing.assert_close(*results)
    assert not list_host_operators()


@needs_xla
@pytest.mark.timeout(1200)
def test_losses_gradients_and_statistics_match_torch(device):
    """In float64. In fp32, rounding flips a few discrete choices, in torch as much as in XLA: a ReLU's side, the pixel
    that refinement reads, an L1 loss's sign, a box's extreme point. Over six seeds of the demo, torch's fp32 gradient
    is 0.1% to 1.1% off its float64 one, and under 0.01% if those choices are taken from float64."""
    actual, expected = (
        compute_gradients(device=target_device, pixel_head=True) for target_device in (device, torch.device("cpu"))
    )
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        rtol = 1e-3 if name.endswith("running_var") else 1e-6  # XLA divides this variance by n, and torch by n - 1
        torch.testing.assert_close(value, expected[name], rtol=rtol, atol=1e-8, msg=lambda text, n=name: f"{n}: {text}")


@needs_xla
@pytest.mark.timeout(2400)
def test_the_demo_reaches_the_default_paths_f1_and_compiles_only_at_the_start(tmp_path):
    config, compilation_counts = cpn.Schedule.load("schedule.json")[3].dump_explicit() | {"seed": 0}, []
    actual = cpn.train(
        config, output_path=tmp_path, device="xla", on_epoch=lambda _: compilation_counts.append(count_compilations())
    )
    expected = cpn.train(config, output_path=tmp_path, device="cpu")
    assert actual.best_f1 > expected.best_f1 - 0.03 > 0.85
    assert len(compilation_counts) == 3 and len(set(compilation_counts)) == 1
    assert not list_host_operators()
    program = "import sys, torch; sys.modules['torch_xla'] = None; [torch.load(name) for name in sys.argv[1:]]"
    run_command([sys.executable, "-c", program, actual.folder / "best.pt", actual.folder / "last.pt"])


@needs_xla
@pytest.mark.timeout(2400)
def test_a_run_of_the_default_schedule_moves_between_xla_and_the_cpu(tmp_path):
    """With Muon, a moving average and every head. Dropout is drawn differently on each device."""
    config = (
        {"extends": "default.json"}
        | TINY_CONFIG
        | ALL_STEP_OPTIONS
        | {"head_dropout": 0, "rescale": 1, "diameter": None}
    )
    config |= {"encoder_kwargs": {"base_channels": 8, "depth": 2}, "scheduler": None, "lr": 1e-3}
    del config["batch_size"]
    for epochs, device in enumerate(("cpu", "xla", "cpu"), 1):
        migrated_run = cpn.train(config | {"epochs": epochs}, output_path=tmp_path, name="migrated", device=device)
    cpu_run = cpn.train(config | {"epochs": 3}, output_path=tmp_path, name="cpu", device="cpu")
    actual, expected = (
        [float(row["loss"]) for row in read_csv_rows(run.folder / "metrics.csv")] for run in (migrated_run, cpu_run)
    )
    assert actual == pytest.approx(expected, rel=2e-3)
    assert not list_host_operators()
