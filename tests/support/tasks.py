"""Tables for `hetrun map`, and what its tasks leave behind."""

import csv
from collections import Counter

MAP = ["map", "tasks.csv", "-o", "results.csv"]


def write_tasks(folder, header, *rows):
    with (folder / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row if type(row) is list else [row] for row in [header, *rows])


def results(folder, column=None):
    with (folder / "results.csv").open(newline="") as file:
        return [row[column] if column else row for row in csv.DictReader(file)]


def shell(script, *arguments):
    """The end of a command line whose tasks run a script. Each first notes its `$1` in `starts`."""
    return ["--", "sh", "-c", f'echo "$1" >>starts; {script}', "sh", *(arguments or ["{#}"])]


def starts(folder):
    """How often each task has begun."""
    path = folder / "starts"
    return Counter(path.read_text().splitlines() if path.exists() else [])
