"""Settings of the process that undo the overlap."""

import os
import re

ONE_QUEUE = (
    "CUDA_DEVICE_MAX_CONNECTIONS=1 gives all streams one queue on the GPU, so the model's kernels "
    "wait behind jax_offload's copies, most of all in a step that is not streamed. Unset it before "
    "JAX starts; some trainers and containers set it for you."
)


def has_one_queue() -> bool:
    return bool(re.fullmatch(r"\s*0*1\s*", os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "")))
