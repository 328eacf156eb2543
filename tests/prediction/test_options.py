"""The flags that the commands derive from `Options`."""

import shlex

import pytest

from cpn.cli import measure, predict
from cpn.cli.arguments import CommandParser
from cpn.measurement.options import MEASURE_OPTION_NAMES, make_options
from cpn.utils.errors import InputError


def parse_predict_flags(flags):
    parser = CommandParser()
    predict.add_arguments(parser)
    return make_options(predict.collect_options(parser.parse_args(shlex.split(f"-m nuclei -i in -o out {flags}"))))


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("", {}),
        ("--tile 256 --tta --skip-blank", {"tile": 256, "tta": True, "skip_blank": 0.01}),
        ("--diameter 30 --pixel-size 1 --min-area 5", {"diameter": 30.0, "pixel_size": 1.0, "min_area": 5.0}),
        ("--diameter 10um --ring 2", {"diameter": "10um", "ring": 2}),
        ("--z MAX --t 3 --region 1,2,3,4", {"z": "max", "t": 3, "region": [1, 2, 3, 4]}),
        ("--mask 2024 --pattern A,B", {"mask": "2024", "pattern": "A,B"}),
        ("--set score_thresh=0.3 --set level=1 --overwrite", {"score_thresh": 0.3, "level": 1, "overwrite": True}),
    ],
)
def test_flags_equal_keyword_options(flags, keywords):
    assert repr(parse_predict_flags(flags)) == repr(make_options(keywords))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tile 3", r"tile \(3\) must be 64 or more"),
        ("--z all", "\"z\" is 'all'.*'stitch'.*integer"),
        ("--region 1,2,3", '"region".*4 items'),
        ("--batch 1.5", '"batch" is 1.5.*integer'),
        ("--scale 100", '"scale" is 100.*16'),
        ("--diameter nan", "(?i)nan"),
    ],
)
def test_invalid_flag_value_is_rejected(flags, message):
    with pytest.raises(InputError, match=message):
        parse_predict_flags(flags)


@pytest.mark.parametrize("flags", ["--tile 256", "--set score_thresh=0.3"])
def test_measure_rejects_options_that_need_a_model(flags):
    parser = CommandParser()
    measure.add_arguments(parser)
    with pytest.raises(InputError, match=r"tile|score_thresh"):
        predict.collect_options(parser.parse_args(f"-i in -o out --labels in {flags}".split()), MEASURE_OPTION_NAMES)
