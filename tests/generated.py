"""The files that are generated from the settings. `make docs` rewrites them."""

import itertools
from pathlib import Path

from pipeline import Settings
from pipeline._flags import describe, metavar
from preshuffle._options import options

ROOT = Path(__file__).parent.parent
MARK = "<!-- `make docs` writes what follows. -->\n"


def settings_page():
    lines = [(ROOT / "docs/settings.md").read_text().partition(MARK)[0] + MARK.strip()]
    for heading, group in itertools.groupby(options(Settings), lambda each: each.group):
        lines += ["", f"## {heading}", "", "| Flag | Meaning |", "| --- | --- |"]
        for each in group:
            value = "" if each.kind is bool and not each.default else f" {metavar(each)}"
            cells = [f"`{each.flag}{value}`", describe(each).replace("<", "&lt;")]
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


GENERATED = {"docs/settings.md": settings_page}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        (ROOT / name).write_text(generate())
