from helpers import write_pairs
from training_helpers import write_volume

from cpn import Config
from cpn.data.splits import select_validation_indices
from cpn.training.plan import gather_data


def test_folds_partition_the_images_and_keep_slides_together():
    stems = [f"slide{slide}_tile{tile}" for slide in range(7) for tile in range(slide + 1)]
    folds = [select_validation_indices(stems, 0, 0, r"(slide\d)", 3, fold) for fold in range(3)]
    assert sorted(i for fold in folds for i in fold) == list(range(28))
    assert sum(len({stems[i][:6] for i in fold}) for fold in folds) == 7
    assert len(select_validation_indices(stems, 0.1, 0, None)) == 2 and select_validation_indices(
        stems, 0.25, 0, None
    ) != select_validation_indices(stems, 0.25, 1, None)


def test_split_settings_select_whole_groups(tmp_path):
    write_pairs(tmp_path, 20, size=16, first_seed=10)

    def list_validation_names(**settings):
        return sorted(record.name for record in gather_data(tmp_path, Config(**settings)).val)

    assert (
        len(list_validation_names()) == 2
        and len(list_validation_names(val_fraction=0.25)) == 5
        and list_validation_names(val_fraction=0) == []
    )
    assert list_validation_names(split_seed=1) != list_validation_names() == list_validation_names(seed=1)
    assert len({name[:3] for name in list_validation_names(val_fraction=0.5, group_pattern=r"im(\d)")}) == 1
    assert sorted(name for fold in range(3) for name in list_validation_names(folds=3, fold=fold)) == [
        f"im{i}" for i in range(10, 30)
    ]


def test_a_stack_is_found_in_a_small_source_beside_a_large_one(tmp_path, monkeypatch):
    monkeypatch.setattr("cpn.data.splits.MAX_HEADER_READS", 2)
    flat, deep = write_pairs(tmp_path / "flat", 6), write_volume(tmp_path / "deep", metadata={"axes": "ZYX"})
    data = gather_data(tmp_path, Config(data=[{"path": str(flat)}, {"path": str(deep)}], val_fraction=0))
    assert [len(source.records) for source in data.train] == [6, 10]
