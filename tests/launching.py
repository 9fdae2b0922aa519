"""Launches a command's job by hand, as if for a cluster or for this machine."""

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from preshuffle.running.run import new_run
from transforms.commands import add_graph


def launched(launch, settings, output, local=False):
    return launch(settings, new_run(output, local=local, cores=2 if local else 256))


def run_twice_over(job):
    """Runs the job on a runner that repeats every bundle."""
    with beam.Pipeline(FnApiRunner(bundle_repeat=1)) as root:
        add_graph(job, root)
