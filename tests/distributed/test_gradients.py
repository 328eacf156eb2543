"""A step on several ranks equals a step on one rank with the combined batch."""

import pytest
import torch
from step_helpers import REPLICATE_PADDING_OPTIONS, compute_gradients

HEAD = "core.fourier_head.block.0.weight"


def compute_compiled_gradients():
    """Trace as the compiler does, but skip code generation, which would take minutes."""
    from torch._dynamo.utils import counters

    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        result = compute_gradients(passes=3, compile=True, **REPLICATE_PADDING_OPTIONS)
    return result, counters["stats"]["unique_graphs"], list(counters["graph_break"])


@pytest.fixture(scope="module")
def reference_gradients():
    result = compute_gradients()
    assert result[HEAD].abs().max() > 1e-4
    return result


@pytest.mark.parametrize(("rank_count", "bucket_cap_mb"), [(2, 25), (2, 0.01), (3, 25)])
@pytest.mark.slow
def test_gradients_and_statistics_do_not_depend_on_ranks(ranks, reference_gradients, rank_count, bucket_cap_mb):
    for actual in ranks(rank_count).run(compute_gradients, bucket_cap_mb=bucket_cap_mb):
        torch.testing.assert_close(actual, reference_gradients, rtol=1e-7, atol=1e-9)


@pytest.mark.slow
def test_a_compiled_step_is_one_graph_and_gives_the_same_gradients(ranks):
    reference_gradients = compute_gradients(**REPLICATE_PADDING_OPTIONS)
    actual, graphs, breaks = ranks(2).run(compute_compiled_gradients)[1]
    assert (graphs, breaks) == (1, [])
    names = [name for name in reference_gradients if name.endswith(("weight", "loss"))]
    torch.testing.assert_close(
        [actual[name] for name in names], [reference_gradients[name] for name in names], rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("bucket_cap_mb", [25, 0.01])
def test_compressed_gradients_are_close_and_equal_on_all_ranks(ranks, reference_gradients, bucket_cap_mb):
    first, second = ranks(2).run(compute_gradients, gradient_compression="bf16", bucket_cap_mb=bucket_cap_mb)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert 1e-5 < (first[HEAD] - reference_gradients[HEAD]).norm() / reference_gradients[HEAD].norm() < 0.01
