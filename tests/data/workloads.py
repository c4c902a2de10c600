"""The workloads behind the public Ansor logs, as a user would write them."""

from costmodel import te


@te.register_workload
def ansor_mm(n, depth, m, dtype):
    a, b = te.placeholder((n, depth), dtype, "A"), te.placeholder((depth, m), dtype, "B")
    k = te.reduce_axis((0, depth), "k")
    product = te.compute(
        (n, m), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "matmul", attrs={"layout_free_placeholders": [b]}
    )
    return [a, b, product]


@te.register_workload
def matmul_add(n, depth, m, dtype):
    a, b, product = ansor_mm(n, depth, m, dtype)
    c = te.placeholder((n, m), dtype, "C")
    return [a, b, c, te.compute((n, m), lambda i, j: product[i, j] + c[i, j], "out")]


@te.register_workload
def conv2d_ansor(data_shape, kernel_shape):
    data, kernel = te.placeholder(data_shape, name="data"), te.placeholder(kernel_shape, name="kernel")
    (n, ci, h, w), (co, _, kh, kw) = data_shape, kernel_shape

    def pad(b, c, y, x):
        return te.if_then_else(te.all(y >= 1, y < h + 1, x >= 1, x < w + 1), data[b, c, y - 1, x - 1], 0.0)

    padded = te.compute((n, ci, h + 2, w + 2), pad, "padded")
    rc, ry, rx = (te.reduce_axis((0, size)) for size in (ci, kh, kw))

    def convolve(b, f, y, x):
        return te.sum(padded[b, rc, y + ry, x + rx] * kernel[f, rc, ry, rx], axis=[rc, ry, rx])

    return [data, kernel, te.compute((n, co, h + 3 - kh, w + 3 - kw), convolve, "conv")]
