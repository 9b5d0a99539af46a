"""`leakguard report` shows the curves and findings in a run's records."""

import json
import shutil
import sys
from argparse import Namespace

from leakguard.cli.console import fit, show
from leakguard.report import terminal
from leakguard.report.record import read_records
from leakguard.wording import plain


def execute(options: Namespace) -> None:
    records, problems = read_records(options.place)
    for problem in problems:
        print(f"leakguard report: passed over {plain(problem)}", file=sys.stderr)
    if options.json:
        show(json.dumps(terminal.as_json(records)))
    else:
        shades = terminal.BLOCKS if fit(terminal.BLOCKS) == terminal.BLOCKS else terminal.ASCII
        show(terminal.render(records, shutil.get_terminal_size((100, 24)).columns, shades))
