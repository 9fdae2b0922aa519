"""From long documents to shorter ones."""

from apache_beam.pvalue import PCollection

from preshuffle.building.documents import split_documents
from transforms.documents import check_tables, run_on_documents
from transforms.steps import JobTransform


class SplitDocuments(JobTransform):
    """Cuts each kept document that is longer than `split_long_docs` into several rows."""

    def expand(self, documents: PCollection) -> PCollection:
        return run_on_documents(self, self._job, split_documents, check_tables(documents))
