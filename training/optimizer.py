"""The optimiser that recipes use, unless they name another."""

from typing import Any

import optax

_WARM_UP, _FINAL_RATE = 0.05, 0.02


def adamw(learning_rate: Any, weight_decay: Any, steps: Any) -> optax.GradientTransformation:
    """AdamW on clipped gradients, with a warm-up and a cosine schedule. Only kernels decay. The arguments may be
    traced, so that changing one compiles nothing."""
    warm_up, cosine = optax.linear_schedule(0, 1, 1), optax.cosine_decay_schedule(1, 1, _FINAL_RATE)
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            lambda step: learning_rate * warm_up((step + 1.0) / (_WARM_UP * steps)) * cosine(step / steps),
            weight_decay=weight_decay,
            mask=lambda weights: {name: name.endswith("kernel") for name in weights},
        ),
    )
