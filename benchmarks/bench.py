"""Measure midstride and its peers, and rewrite their sections of docs/results/performance.md, or of a part's own PAGE.

`make bench` calls this. Keep the machine idle meanwhile.
"""

import argparse
import re
import sys
from importlib import import_module
from pathlib import Path

from turns import HERE

PAGE = HERE.parent / "docs" / "results" / "performance.md"
PARTS = ["reaction", "rate", "sac_speed", "sac_update", "world_time", "start", "wide", "new_tasks", "so101"]


def rewritten(page, title, section):
    """What stands between the title and the next heading, of any level, is replaced."""
    body = re.compile(rf"(?<=^## {re.escape(title)}\n).*?(?=^#|\Z)", re.MULTILINE | re.DOTALL)
    page, found = body.subn(lambda _: f"\n{section.strip()}\n\n", page)
    if found != 1:
        raise ValueError(f"The page has {found} sections named {title!r}")
    return page


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the interpreter of an environment with peers.txt installed")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    for part in map(import_module, options.parts or PARTS):
        print(part.TITLE, file=sys.stderr, flush=True)
        section = part.measure(str(options.peers.absolute()))
        print(section, flush=True)
        page = getattr(part, "PAGE", PAGE)
        page.write_text(rewritten(page.read_text(encoding="utf-8"), part.TITLE, section), encoding="utf-8")


if __name__ == "__main__":
    main()
