"""Import a workload from TVM, schedule it here, and compile it from TVM's own database."""

import tempfile

import numpy as np
import tvm
from tvm import te
from tvm.s_tir import meta_schedule

from costmodel import Sketch
from costmodel.tvm import export_record, export_target, import_workload

A, B, k = te.placeholder((64, 32), name="A"), te.placeholder((32, 48), name="B"), te.reduce_axis((0, 32), "k")
C = te.compute((64, 48), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")

sketch = Sketch(import_workload([A, B, C]), "llvm")
rows, columns, depth = sketch.loops("C")
outer, inner = sketch.split(columns, "width")
sketch.reorder(rows, outer, depth, inner)
sketch.parallel(rows)
sketch.vectorize(inner)

target = export_target(sketch.target)
with tempfile.TemporaryDirectory() as folder:
    export_record(sketch.schedule({"width": 16}), folder)

    # From here on, only TVM is needed.
    database = meta_schedule.database.JSONDatabase(work_dir=folder)
    found = meta_schedule.tir_integration.compile_tir(database, te.create_prim_func([A, B, C]), target)
print(found.mod.script())

a, b = np.random.default_rng(0).random((64, 32), np.float32), np.ones((32, 48), np.float32)
c = tvm.runtime.empty((64, 48), "float32")
tvm.tirx.build(found.mod, target)["main"](tvm.runtime.tensor(a), tvm.runtime.tensor(b), c)
np.testing.assert_allclose(c.numpy(), a @ b, rtol=1e-5)
