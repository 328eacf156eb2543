from collections import Counter

from helpers import write_pairs

from cpn import Config
from cpn.data.sampling import RecordSampler
from cpn.data.splits import find_sources, split_sources


def test_epoch_repeats_each_source_as_configured(tmp_path):
    write_pairs(tmp_path / "neurips_data/Train_Labeled", 2)
    write_pairs(tmp_path / "validation_data", 1)
    for directory in ("external_data", "pseudo"):
        (tmp_path / directory).mkdir()
        for i in range(5):
            (tmp_path / directory / f"{i}.h5").touch()
    config = Config(neurips_reps=3, pseudo_labels="pseudo/*.h5", pseudo_labels_num=2)
    data = split_sources(find_sources(tmp_path, config)[0], config)
    sampler = RecordSampler(data.train, 0, True, 1, None)
    epochs = [Counter(sampler.get_record(epoch, i) for i in range(sampler.length)) for epoch in range(6)]
    assert sampler.steps_per_epoch == 13 and len(data.val) == 1
    assert all(sorted(epoch.values()) == [1] * 7 + [3, 3] for epoch in epochs)
    assert len({record for epoch in epochs for record in epoch if record.kind == "pseudo"}) > 2


def test_without_shuffle_the_images_come_in_order():
    (source,) = find_sources(None, Config(data="synthetic"))[0]
    ordered, shuffled = (
        [RecordSampler([source], 0, on, 1, None).get_record(1, i) for i in range(64)] for on in (False, True)
    )
    assert ordered == source.records != shuffled and set(shuffled) == set(ordered)
