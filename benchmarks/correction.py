"""F1 against the number of corrected images: from a start model and from scratch, suggested and drawn at random.

python benchmarks/correction.py DATA WORK --counts 2 5 10

True labels of DATA/train stand in for corrections, and DATA/val is only scored. As in the manual's loop, each round's
images are suggested by the model of the round before, and the first by the start model. Runs from scratch get as many
steps and crops as the fine-tuning schedule. Run it again to continue.
"""

import argparse
import itertools
import json
import logging
import random
import statistics
import time
from pathlib import Path

import cpn
from cpn.data.splits import list_labelled_records
from cpn.evaluation.metrics import MatchStatistics, summarise_scores
from cpn.io.annotations.labels import open_labels
from cpn.io.filenames import DirectoryListing
from cpn.ops.overlaps import count_overlaps
from cpn.prediction.suggest import assess_fields, select_candidates

BUDGET_KEYS = ("epochs", "steps_per_epoch", "max_steps", "batch_size", "val_fraction")


def score_records(predictor, records):
    scores = []
    for record in records:
        predicted = predictor(record.image).labels
        truth = open_labels(Path(record.labels), image_size=predicted.shape).read()
        scores.append(MatchStatistics.from_overlaps(count_overlaps([(truth, predicted[..., None])])))
    return {key: round(summarise_scores(scores)[key], 4) for key in ("f1", "mean_f1")}


def assess_records(predictor, pool):
    return assess_fields(predictor.segmenter, [record.source for record in pool], predictor.threads)


def suggest_records(assessments, pool, corrected, count):
    remaining = [record for record in pool if record not in corrected]
    selected = select_candidates(
        [assessments[r.source] for r in remaining], [assessments[r.source] for r in corrected], count
    )
    return [remaining[index] for index in selected]


def link_records(records, directory):
    for record in records:
        for subdirectory, file in (("images", record.image), ("labels", record.labels)):
            link = directory / subdirectory / Path(file).name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(file)
    return directory


def load_configs(arguments):
    tuning = cpn.Schedule.load(arguments.schedule).config(0, arguments.overrides)
    scratch = cpn.Schedule.load(arguments.scratch).config(0, arguments.overrides)
    return {
        "start": tuning.dump_explicit() | {"checkpoint": arguments.start},
        "scratch": scratch.dump_explicit() | {key: getattr(tuning, key) for key in BUDGET_KEYS},
    }


def run_correction_rounds(arguments, origin, choice, seed, pool, test, first_assessments):
    """Yield a result for each number of corrected images."""
    config, corrected, predictor = load_configs(arguments)[origin] | {"seed": seed}, [], None
    shuffled = random.Random(seed).sample(pool, len(pool))
    for count in sorted(arguments.counts):
        if choice == "random":
            corrected = shuffled[:count]
        else:
            assessments = first_assessments if predictor is None else assess_records(predictor, pool)
            corrected = corrected + suggest_records(assessments, pool, corrected, count - len(corrected))
        name, start_time = f"{origin}-{choice}-{count}-seed{seed}", time.perf_counter()
        run = cpn.train(config, link_records(corrected, arguments.work / "data" / name), arguments.work, name=name)
        seconds, predictor = round(time.perf_counter() - start_time), cpn.Predictor(run.folder)
        yield {"origin": origin, "choice": choice, "images": count, "seed": seed, "seconds": seconds} | score_records(
            predictor, test
        )


def print_table(results, counts):
    print("| F1 (lowest to highest seed) | " + " | ".join(f"{count} images" for count in counts) + " |")
    print("| --- " * (1 + len(counts)) + "|")
    for arm in dict.fromkeys((result["origin"], result["choice"]) for result in results):
        cells = []
        for count in counts:
            f1 = [r["f1"] for r in results if (r["origin"], r["choice"], r["images"]) == (*arm, count)]
            cells.append(f"{statistics.mean(f1):.3f} ({min(f1):.3f} to {max(f1):.3f})")
        print(f"| {', '.join(arm)} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--start", default="nuclei", help="the model to start from")
    parser.add_argument("--schedule", default="finetune.json")
    parser.add_argument("--scratch", default="cpu.json", help="the schedule of the runs from scratch")
    parser.add_argument("--counts", type=int, nargs="+", default=[2, 5, 10])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--origins", nargs="+", choices=["start", "scratch"], default=["start", "scratch"])
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    pool, test = (
        list_labelled_records(DirectoryListing(arguments.data.resolve() / part), []) for part in ("train", "val")
    )
    start = cpn.Predictor(arguments.start)
    print(json.dumps({"origin": "start", "images": 0} | score_records(start, test)), flush=True)
    assessments, results = assess_records(start, pool), []
    for seed, origin, choice in itertools.product(arguments.seeds, arguments.origins, ("suggested", "random")):
        for result in run_correction_rounds(arguments, origin, choice, seed, pool, test, assessments):
            results.append(result)
            print(json.dumps(result), flush=True)
    print_table(results, sorted(arguments.counts))


if __name__ == "__main__":
    main()
