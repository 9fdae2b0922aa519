"""The files that are generated from the settings. `make docs` rewrites them."""

import itertools
import json
from pathlib import Path

from pipeline import Settings
from pipeline.flags import describe, metavar
from preshuffle.options import options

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


def template_parameter(each):
    entry = {
        "name": each.name,
        "label": each.name.replace("_", " ").capitalize(),
        "helpText": describe(each),
        "isOptional": each.name not in ("input", "output"),
        "paramType": "TEXT",
    }
    if each.repeats:
        entry["helpText"] += ' Give several as a JSON list: ["a", "b"].'
    elif each.choices:
        entry["helpText"] += f" One of: {', '.join(each.choices)}."
        entry["regexes"] = [f"^({'|'.join(each.choices)})$"]
    elif each.kind is bool:
        entry["helpText"] += " Either true or false."
        entry["regexes"] = ["^(true|false)$"]
    elif each.kind is int:
        entry["regexes"] = ["^-?[0-9]+$"]
    return entry


def template_metadata():
    config = {
        "name": "config",
        "label": "Settings file",
        "helpText": "A YAML file of settings, named as the parameters are. Parameters override it.",
        "isOptional": True,
        "paramType": "GCS_READ_FILE",
    }
    metadata = {
        "name": "preshuffle",
        "description": "Turns text shards into the exact token batches a language model trains on.",
        "streaming": False,
        "parameters": [*map(template_parameter, options(Settings)), config],
    }
    return json.dumps(metadata, indent=2) + "\n"


GENERATED = {
    "docs/settings.md": settings_page,
    "templates/dataflow/metadata.json": template_metadata,
}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        (ROOT / name).write_text(generate())
