"""Teacher against student at the same number of steps, with labels for a few of a data set's training images.

python benchmarks/selftraining.py DATA WORK --seed 0
"""

import argparse
import json
import random
from pathlib import Path

import cpn
from cpn.training.plan import gather_data

KEYS = "pseudo_fg_score", "pseudo_bg_score", "pseudo_min_uncertainty", "pseudo_uncertainty_margin"
RULES = {"default": (), "published": (0.9, 0.1, 0.5, 0.1), "trusting": (0.0, 1.0, 0.0, -1.0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--labelled", type=int, default=3, help="images whose labels are used")
    parser.add_argument("--unlabelled", type=int, help="use only this many unlabelled images")
    parser.add_argument("--rules", nargs="*", choices=RULES, default=["default"], help="a student for each")
    parser.add_argument("--tta", action="store_true", help="the teacher labels with flips and rotations")
    arguments = parser.parse_args()
    data, work_directory = arguments.data.resolve(), arguments.work.resolve() / f"seed-{arguments.seed}"
    records = [record for source in gather_data(data, cpn.Config()).train for record in source.records]
    random.Random(arguments.seed).shuffle(records)
    count = arguments.labelled
    for record in records[:count]:
        for subdirectory, file in (("images", record.image), ("labels", record.labels)):
            link = work_directory / "labelled" / subdirectory / Path(str(file)).name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(str(file))
    config = cpn.Schedule.load("cpu.json")[0].dump_explicit() | {
        "data": [str(work_directory / "labelled"), {"path": str(data / "val"), "role": "val"}],
        "seed": arguments.seed,
        "batch_size": 8,
        "uncertainty_head": True,
        "epochs": 1,
        "steps_per_epoch": arguments.steps,
        "val_max_images": None,
        "val_max_size": 512,
    }
    teacher = cpn.train(config, output_path=work_directory, name="teacher")
    unlabelled = [record.image for record in records[count:][: arguments.unlabelled]]
    cpn.Predictor(teacher.folder, tta=arguments.tta).run(unlabelled, work_directory / "pseudo", ["h5"])
    scores = {"teacher": teacher.best_f1}
    for name in arguments.rules:
        rules = dict(zip(KEYS, RULES[name], strict=False))
        student = config | rules | {"pseudo_labels": str(work_directory / "pseudo"), "pseudo_labels_num": count}
        scores[name] = cpn.train(student, output_path=work_directory, name=name).best_f1
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
