"""Settings that drop documents by their text."""

from dataclasses import dataclass

from preshuffle._errors import UsageError
from preshuffle._options import Group, option


@dataclass(frozen=True, kw_only=True)
class FilterSettings(Group):
    """Filters."""

    min_doc_length: int = option(0, "Keep documents longer than N characters.", minimum=0)
    max_doc_length: int | None = option(None, "Keep documents of at most N characters.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_doc_length is not None and self.max_doc_length <= self.min_doc_length:
            raise UsageError(
                f"no document is longer than --min-doc-length {self.min_doc_length} and within "
                f"--max-doc-length {self.max_doc_length}"
            )
