"""A type checker for jaxtyping's import hook that checks the array annotations, and no others."""

import functools
import inspect
import typing

import jax.numpy as jnp
import jaxtyping
import numpy as np


def check(where, annotation, value):
    if typing.get_origin(annotation) is tuple and Ellipsis not in typing.get_args(annotation):
        for each, part in zip(typing.get_args(annotation), value, strict=True):
            check(where, each, part)
    elif inspect.isclass(annotation) and issubclass(annotation, jaxtyping.AbstractArray):
        array = jnp.asarray(value) if isinstance(value, np.ndarray) and annotation.array_type is jnp.ndarray else value
        if not isinstance(array, annotation):
            raise TypeError(f"{where} is {array.dtype}{list(array.shape)}, and not {annotation.__name__}")


def checked(function):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **options):
        for name, value in signature.bind(*args, **options).arguments.items():
            check(f"{function.__qualname__}: {name}", signature.parameters[name].annotation, value)
        result = function(*args, **options)
        check(f"{function.__qualname__}: the result", signature.return_annotation, result)
        return result

    return call
