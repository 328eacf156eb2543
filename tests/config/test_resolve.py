import pytest

from cpn import Config, InputError, Schedule
from cpn.config.settings import ResolvedConfig, get_sampler_seeds, resolve_config, resolve_run_values


def test_learning_rate_is_scaled_and_overridden_correctly():
    scaled = {"base_lr": 0.001, "base_bs": 16, "batch_size": 8}
    assert resolve_config(Config(**scaled), 8).lr == pytest.approx(0.002)
    assert resolve_config(Config(**scaled, base_lr_scale="linear"), 8).lr == pytest.approx(0.004)
    assert resolve_config(Config(optimizer={"Adam": {"lr": 0.3}}), 8).lr == 0.3
    assert resolve_config(Config(optimizer={"Adam": {"lr": 0.3}}, lr=0.2), 8).lr == 0.2
    random_rate = {"base_lr": {"loc": 0.001, "scale": 0.01}}
    rates = [resolve_config(Config(**random_rate, seed=seed), 1).lr for seed in [0, *range(20)]]
    assert min(rates) > 0 and rates[0] == rates[1] and len(set(rates)) == 20
    with pytest.raises(InputError, match="diverge"):
        resolve_config(Config(**random_rate, base_lr_sync=False), 2)


def test_resolution_is_complete_and_idempotent():
    requested = Config(rescale="auto", global_batch_size=12, accumulate=2)
    config = resolve_config(requested, 3, {"rescale": 0.5})
    assert isinstance(config, ResolvedConfig) and (config.batch_size, config.rescale, config.rank_count) == (2, 0.5, 3)
    assert resolve_config(config, 3) == config and requested.seed is None
    with pytest.raises(InputError, match="rescale"):
        resolve_config(requested, 3)
    with pytest.raises(InputError, match="Use 1, 2, 3, 6 ranks"):
        resolve_config(requested, 4, {"rescale": 0.5})


def test_derived_values_are_validated():
    with pytest.raises(InputError, match='"image_mean" needs one value'):
        resolve_config(Config(image_mean=[0.1, 0.2, 0.3]), 1, {"in_channels": 2})


def test_seed_determines_the_sampler_seed_unless_it_is_set():
    assert (
        resolve_config(Config(seed=1)).sampler_seed
        == resolve_config(Config(seed=1)).sampler_seed
        != resolve_config(Config()).sampler_seed
    )
    assert get_sampler_seeds(resolve_config(Config(sampler_seed=5), 3), 3) == [5, 5, 5]
    assert len(set(get_sampler_seeds(resolve_config(Config(sampler_seed=5, sampler_seed_sync=False), 3), 3))) == 3


@pytest.mark.parametrize("rank_count", [1, 2, 4, 8])
def test_finetune_schedule_divides_over_up_to_eight_ranks(rank_count):
    assert resolve_run_values(Schedule.load("finetune.json")[0], rank_count)["batch_size"] * rank_count == 8
