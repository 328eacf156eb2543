import pickle

import nibabel
import numpy as np
import pytest
import tifffile
from training_helpers import write_volume

import cpn
from cpn import Config
from cpn.data.cache import ExampleCache
from cpn.data.preflight import run_preflight_checks
from cpn.training.plan import gather_data
from cpn.transforms.normalisation import NormalisedPlane


@pytest.mark.parametrize("options", [{"metadata": {"axes": "ZYX"}}, {"metadata": {"axes": "TYX"}}, {"metadata": None}])
def test_planes_of_a_stack_share_their_statistics(tmp_path, options):
    config = Config(val_fraction=0, data_norm_method="prov")
    examples = [record.open(config) for record in gather_data(write_volume(tmp_path, **options), config).records]
    labels = np.stack([example.labels.read()[..., 0] for example in examples])
    np.testing.assert_array_equal(labels, tifffile.imread(tmp_path / "labels/volume.tif"))
    assert examples[0].normalised.read().max() < 0.05 and examples[5].normalised.read().max() == 1


def test_planes_of_a_stack_stay_in_one_split(tmp_path):
    for name in "abcde":
        write_volume(tmp_path, name, depth=6)
    data = gather_data(tmp_path, Config())
    assert len(data.val) == 6 and len({record.image for record in data.val}) == 1
    assert len(data.train[0].records) == 24 and data.val[0].image not in {r.image for r in data.train[0].records}


def test_the_setting_stack_still_takes_one_plane(tmp_path):
    config = Config(stack=3)
    (record,) = gather_data(write_volume(tmp_path, metadata={"axes": "ZYX"}), config).records
    assert record.open(config).image.z == 3


def test_labels_of_another_depth_are_rejected(tmp_path):
    write_volume(tmp_path, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "labels/volume.tif", np.ones((7, 48, 48), np.uint16), metadata={"axes": "ZYX"})
    with pytest.raises(cpn.InputError, match=r"volume.tif.*7 planes.*10"):
        run_preflight_checks(gather_data(tmp_path, Config()), Config())


def test_the_cache_measures_each_stack_once(tmp_path, monkeypatch):
    for name in "ab":
        write_volume(tmp_path, name)
    config, measured, measure = Config(val_fraction=0), [], NormalisedPlane.from_image
    monkeypatch.setattr(
        NormalisedPlane, "from_image", lambda image, *rest: (measured.append(image.path), measure(image, *rest))[1]
    )
    records = sorted(gather_data(tmp_path, config).records, key=lambda record: record.z)
    cache = ExampleCache(config, records)
    assert len([cache.open(record).normalised.read() for record in records]) == 20 and len(measured) == 2


def test_the_cache_holds_a_volume_that_is_decoded_whole_only_once(tmp_path):
    for path in write_volume(tmp_path, depth=20).glob("*/volume.tif"):
        nibabel.save(nibabel.Nifti1Image(tifffile.imread(path).T, np.eye(4)), path.with_suffix(".nii.gz"))
        path.unlink()
    config = Config(val_fraction=0)
    records = gather_data(tmp_path, config).records
    cache = ExampleCache(config, records)
    for record in records:
        example = cache.open(record)
        example.normalised.read(), example.labels.read()
        cache.store_example(record, example)
    other = pickle.loads(pickle.dumps(cache))
    assert len(records) == 20 and cache.memory.used_bytes < 20 * 48 * 48 * 15
    np.testing.assert_array_equal(other.open(records[5]).labels.read(), records[5].open(config).labels.read())
    np.testing.assert_array_equal(other.open(records[5]).normalised.read(), records[5].open(config).normalised.read())
