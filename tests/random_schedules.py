import numpy as np

import costmodel as cm
from costmodel import Sketch, te


def random_schedule(seed):
    """A strided stencil over a producer, under a reduction, with random splits that need not divide."""
    random = np.random.default_rng(seed)
    n, m, stride, taps = (int(random.integers(low, high)) for low, high in ((2, 7), (2, 7), (1, 3), (1, 4)))
    a = te.placeholder((n * stride + taps, m), name="A")
    b = te.compute(a.shape, lambda i, j: a[i, j] * 2, "B")
    k = te.reduce_axis((0, taps), "k")
    c = te.compute((n, m), lambda i, j: te.sum(b[i * stride + k, j], k), "C")
    sketch = Sketch(cm.Graph([a, c]))
    for loop in sketch.loops(c):
        sketch.split(loop, *[None] * int(random.integers(1, 3)), inner=bool(random.random() < 0.8))
    loops = sketch.loops(c)
    if random.random() < 0.5:  # interleave the axes, keeping each one's loops in order
        sketch.reorder(*sorted(loops, key=lambda loop: loop.name[-1]))
    first, second = sketch.loops(c)[:2]
    if random.random() < 0.6 and first.reduce == second.reduce:
        fused = sketch.fuse(first, second)
        if random.random() < 0.5:
            sketch.split(fused, None)
    if random.random() < 0.8:
        sketch.compute_at(b, sketch.loops(c)[int(random.integers(3))])
    return sketch.schedule(random.integers(1, 4, len(sketch.knobs)))
