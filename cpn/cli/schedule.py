"""`cpn schedule`: list the configs of a schedule."""

import argparse
import json

from cpn.cli.arguments import print_table
from cpn.config.schedule import Schedule

_MAX_LISTED_CONFIGS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the schedule file")
    parser.add_argument("-c", "--config_id", metavar="IDS", help="list only these configs, such as 0,3-5")
    format_group = parser.add_mutually_exclusive_group()
    format_group.add_argument("--count", action="store_true", help="print only the number of configs")
    format_group.add_argument("--json", action="store_true", help="print the list of configs, with every key")


def run(arguments: argparse.Namespace) -> None:
    schedule = Schedule.load(arguments.file)
    if arguments.count:
        print(schedule.count if arguments.config_id is None else len(schedule.select(arguments.config_id)))
        return
    is_truncated = arguments.config_id is None and not arguments.json and schedule.count > _MAX_LISTED_CONFIGS
    ids = range(_MAX_LISTED_CONFIGS) if is_truncated else schedule.select(arguments.config_id)
    configs = [schedule.config(config_id) for config_id in ids]
    if arguments.json:
        print(json.dumps([config.dump_all() for config in configs], indent=2))
        return
    keys = schedule.varying
    rows = [[str(i), *(json.dumps(schedule.values(i)[key], ensure_ascii=False) for key in keys)] for i in ids]
    print_table([["id", *keys], *rows])
    if is_truncated:
        print(f"... and {schedule.count - _MAX_LISTED_CONFIGS:,} more; choose some with -c.")
