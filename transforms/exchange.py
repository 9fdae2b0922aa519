"""The one transform that regroups tables."""

from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from preshuffle.running.exchange import Delivery
from preshuffle.running.run import Run
from transforms.steps import INLINE_GROUP, RunTransform


class Exchange(RunTransform):
    """Takes the parcels that steps sent to the exchange `name`, and emits a delivery per key."""

    def __init__(self, job: Run, name: str) -> None:
        super().__init__(job)
        self.label = f"Exchange({name})"
        self._name = name

    def expand(self, parcels: PCollection) -> PCollection:
        if not self._job.local:
            # The group goes to the step as it is. Wrapped here, it would be pickled whole as one
            # element wherever the runner does not fuse the two, as before a side input.
            parcels.element_type = beam.typehints.KV[int, bytes]
            return parcels | beam.GroupByKey().with_output_types(INLINE_GROUP)
        grouped = parcels | beam.CombinePerKey(sum).with_input_types(tuple[int, int])
        return grouped | beam.Map(_address, self._name)


def _address(group: Any, name: str) -> Any:
    return Delivery(name, *group)
