"""Fills in the report's template, report.html."""

import importlib.resources
import os
from typing import Any

import jinja2

from preshuffle import storage
from preshuffle.errors import UsageError
from preshuffle.formats import card
from preshuffle.formats.manifest import Manifest
from preshuffle.inspecting import figures
from preshuffle.inspecting.show import show_rows
from preshuffle.inspecting.tables import Provenance
from preshuffle.terminal import amount, inert

# The template starts with this, which tells a report from a page of the user's own.
_START = b'<!doctype html>\n<html lang="en" data-generator="preshuffle">'


def write_report(root: str, manifest: Manifest, url: str, samples: int) -> None:
    storage.check_writable(os.path.dirname(storage.absolute(url)))
    if storage.exists(url) and storage.read(url, 0, len(_START)) != _START:
        raise UsageError(f"{storage.shown(url)} exists and is no report; choose another --output")
    storage.write(url, render_report(root, manifest, samples).encode())


def render_report(root: str, manifest: Manifest, samples: int) -> str:
    provenance, train = Provenance(root, manifest), manifest.splits["train"]
    samples = min(samples, train.layout.rows)
    uids = [n * (train.layout.rows - 1) // max(1, samples - 1) for n in range(samples)]
    return _template().render(
        name=storage.shown(root).rstrip("/").rpartition("/")[2],
        manifest=manifest,
        train=train,
        document_funnel=figures.document_funnel(manifest),
        token_funnel=figures.token_funnel(manifest),
        lengths=figures.document_lengths(provenance),
        sources=figures.largest_sources(manifest),
        mix=figures.source_mix(provenance, manifest),
        rows=show_rows(root, manifest, "train", uids),
        settings=list(card.settings(manifest)),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_inert,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"amount": amount, "number": "{:,}".format, "of": _percent}
    source = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return environment.from_string(source)


def _inert(value: Any) -> Any:
    """Escaping leaves control characters and direction overrides as they are."""
    return inert(value) if type(value) is str else value


def _percent(part: float, whole: float, digits: int = 1) -> str:
    return f"{part / (whole or 1):.{digits}%}"
