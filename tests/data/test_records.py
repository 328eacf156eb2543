import json

import h5py
import numpy as np
import tifffile
from PIL import Image

from cpn import Config
from cpn.data.preflight import run_preflight_checks
from cpn.data.splits import find_sources
from cpn.data.synthetic import synthetic_cells
from cpn.training.plan import gather_data


def test_classes_come_from_tables_images_and_h5(tmp_path):
    image, labels, class_ids = synthetic_cells(0, 64, classes=4)
    for name in "abc":
        tifffile.imwrite(tmp_path / f"{name}.tif", image)
        tifffile.imwrite(tmp_path / f"{name}_masks.tif", labels)
    (tmp_path / "a_classes.csv").write_text(
        "\ufeffClass,ID\r\n" + "".join(f"{k},{i}\r\n" for i, k in enumerate(class_ids, 1))
    )
    (tmp_path / "b_classes.json").write_text(json.dumps(dict(enumerate(class_ids.tolist(), 1))))
    Image.fromarray(np.append(0, class_ids).astype(np.uint8)[labels]).save(tmp_path / "c_class.png")
    (tmp_path / "d").mkdir()
    with h5py.File(tmp_path / "d/d.h5", "w") as file:
        file.update(image=image, labels=labels, classes=class_ids)
    config = Config(classes=4, data=[".", "d"])
    records = [record for source in find_sources(tmp_path, config)[0] for record in source.records]
    assert len(records) == 4
    for record in records:
        assert record.open(config).get_object_classes(None, labels[..., None])[1].tolist() == class_ids.tolist()


def test_contour_file_beside_an_image_provides_labels_and_class_names(tmp_path):
    def make_square_feature(corner, class_name):
        ring = [[corner + x, corner + y] for x, y in ((0, 0), (8, 0), (8, 8), (0, 8), (0, 0))]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": class_name}}}

    tifffile.imwrite(tmp_path / "a.tif", synthetic_cells(0, 48)[0])
    features = [make_square_feature(4, "Tumor"), make_square_feature(20, "Stroma")]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    config = Config(classes=3)
    data = gather_data(tmp_path, config)
    names = run_preflight_checks(data, config, known_classes=["Tumor"]).class_names
    example = data.records[0].open(config, names)
    labels = example.labels.read()
    assert names == ("Tumor", "Stroma") and np.bincount(labels.ravel())[1:].tolist() == [64, 64]
    assert example.get_object_classes(None, labels)[1].tolist() == [1, 2]
