"""Operators: the kernels of vendors' libraries and of XLA. Each is a few block programs, of which the best counts."""

from costmodel.features.sets import Features
from costmodel.model.kinds.protocols import Kind
from costmodel.model.provenance import TransferErrors
from costmodel.schedule.program import KindName
from costmodel.support.errors import CostModelError

HOST_BOUND = ", host-bound"
"""Ends the key of the rows that were too short for the way in which their table was timed."""


class OperatorKind(Kind):
    """The kind of a table of operators, and of the kernels of a JAX function.

    A task is one operator in one type, and its records are shapes. So their times are to be predicted, not ranked.
    """

    name = KindName.OPERATORS
    features = Features(sets=("triton", "operator"))
    recipe = "operators"
    extra_metrics = ()
    drops_constant_columns = True
    ranks_records = False
    validation_figure = "accuracy"
    transfer_errors = TransferErrors(between_machines=1.6, between_kernels=1.6)

    def shipped_model(self, machine_kind: str) -> str:
        return "operators"

    def kernel_of(self, key: str) -> str:
        return self.workload_key(key)

    def check_read_by(self, features: Features) -> None:
        if "triton" in features.sets and "operator" not in features.sets:
            raise CostModelError(
                f"These features describe one configuration of a kernel, and {self.name} have several. Use the model "
                "or the recipe `operators`, or one made from those."
            )

    def is_host_bound(self, key: str) -> bool:
        return key.endswith(HOST_BOUND)

    def workload_key(self, key: str) -> str:
        return key.removesuffix(HOST_BOUND)
