"""Plant one bug at a time in a copy of the source, and see that the random programs catch it.

    python tools/plant_bugs.py             # All of them.
    python tools/plant_bugs.py arena tail  # Those named.

A bug is caught by a program that fails with it and passes without. The exit status is 1 if one is missed, or
if its line has left the source and it has to be planted anew.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Bug(NamedTuple):
    path: str
    right: str
    wrong: str


BUGS = {
    # Passes.
    "layout": Bug("passes/expand/layouts.py", "b.transpose(x, operand_order)", "x"),
    "padding": Bug(
        "passes/windows.py",
        "pad_for_window(b, x, fill, window)",
        "pad_for_window(b, x, b.full(fill.array, 0), window)",
    ),
    "blocks": Bug(
        "passes/long_reductions.py", "*seeds, attrs=inner", "*reduce.operands[count:], attrs=inner"
    ),
    "layers": Bug("passes/prologue.py", "= numbers[x, call]", "= numbers[x, values.layers[home][0]]"),
    "effects": Bug("hlo/module.py", "self.attrs.custom_call_has_side_effect", "False"),
    # Schedules.
    "tail": Bug(
        "backends/cpu/blocks.py",
        "lane + lanes * (lane >= point.lanes)",
        "lane + lanes * (lane > point.lanes)",
    ),
    "ties": Bug("loops/reducers.py", "first[self._position] <= second", "first[self._position] >= second"),
    "tiles": Bug("backends/cpu/fusions.py", "lives[key].first if key in lives else time", "time"),
    # Buffer assignment.
    "arena": Bug("analysis/packing.py", "first <= intervals[n].last", "first < intervals[n].last"),
    "in_place": Bug(
        "planning/buffers.py", "is_last_use = self.last_reader[source] is x", "is_last_use = True"
    ),
    "swap": Bug("planning/buffers.py", "Copy(aside.get(source, source), target)", "Copy(source, target)"),
}


def fuzz(source, *options):
    """The first fault, as its seed and its kind."""
    command = [sys.executable, ROOT / "tools/fuzz.py", "--stop", *options]
    printed = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": source}, stdout=subprocess.PIPE, text=True
    )
    found = re.search(r"^(\d+): ([^:]+):", printed.stdout, re.MULTILINE)
    return found and found.groups()


def hunt(bug, source, most):
    path = source / "fusel" / bug.path
    text = path.read_text()
    if text.count(bug.right) != 1:
        return False, f"cannot be planted: {bug.path} has changed"
    path.write_text(text.replace(bug.right, bug.wrong))
    try:
        fault = fuzz(source, "--count", str(most))
    finally:
        path.write_text(text)
    if fault is None:
        return False, f"missed by {most} programs"
    seed, kind = fault
    if fuzz(source, "--seeds", seed):
        return False, f"program {seed} fails without it too"
    return True, f"caught by program {seed}: {kind}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="BUG", help=", ".join(BUGS))
    parser.add_argument("--most", type=int, default=3000, help="how many programs to try on each")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BUGS):
        parser.error(f"there is no bug {unknown.pop()}")
    names, caught = options.names or list(BUGS), 0
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "src/fusel", Path(folder, "fusel"))
        for name in names:
            is_caught, outcome = hunt(BUGS[name], Path(folder), options.most)
            caught += is_caught
            print(f"{name}: {outcome}", flush=True)
    print(f"{caught} of {len(names)} bugs are caught")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main())
