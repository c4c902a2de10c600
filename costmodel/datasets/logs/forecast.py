"""Forecasting each bucket's work from the logs so far, so that XLA optimises only the programs that repay it."""

from collections import Counter

from costmodel.features.core.families import PaddingBudget
from costmodel.lowering.tabulation.tables import Bucket, layout_of

_CELLS_WORTH_OPTIMISING = 1e7
"""About 2,000 usual records. For fewer, optimising costs a first command a second or two, and saves a later one a
tenth of that."""


class Forecast:
    """Assumes that the rest of so many `logs` are like those that have been read."""

    def __init__(self, logs: int) -> None:
        self._logs = logs
        self._runs_read = 0
        self._records_read = 0
        self._records_done = 0
        self._cells_done: Counter[Bucket] = Counter()
        self._optimised: set[Bucket] = set()

    def add_run(self, records: int) -> None:
        """Count a run of a log that is about to be featurised."""
        self._runs_read += 1
        self._records_read += records

    def optimises(self, bucket: Bucket, records: int) -> bool:
        """Count some records of that run, and say whether the program for their bucket should be optimised."""
        self._records_done += records
        self._cells_done[bucket] += records * layout_of(bucket).size
        expected_records = self._records_read * max(self._logs / self._runs_read, 1)
        expected_cells = self._cells_done[bucket] * expected_records / self._records_done
        is_long_job = self._cells_done.total() > PaddingBudget.FROM_LOGS
        if is_long_job or expected_cells > _CELLS_WORTH_OPTIMISING:
            self._optimised.add(bucket)
        return bucket in self._optimised
