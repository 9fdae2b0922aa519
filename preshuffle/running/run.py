"""What the steps of any command know: where their scratch files go, and who works with them."""

from dataclasses import dataclass

from preshuffle import storage


@dataclass(frozen=True, kw_only=True)
class Run:
    """One run of one graph. It is small, whatever the input, and travels to every worker."""

    run_id: str
    # Holds a scratch folder for each run on the same output.
    runs: str
    # Whether all workers share a disk, so that tables can be parked in files.
    local: bool
    workers: int

    @property
    def scratch(self) -> str:
        return storage.join(self.runs, self.run_id)
