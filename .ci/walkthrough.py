"""Follows "Adding a rule" in docs/architecture.md: `add FOLDER` edits a copy, `check` runs it."""

import re
import sys
from pathlib import Path

PAGE = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
HEADER, FUNCTION = re.findall(r"```(?:cpp|python)\n(.*?)```", PAGE, re.DOTALL)


def add(folder: str) -> None:
    Path(folder, "jax_offload", "_optimizers", "rmsprop.py").write_text(FUNCTION)
    rules = Path(folder, "ffi", "rules")
    (rules / "rmsprop.h").write_text(HEADER)
    text = (rules / "rules.h").read_text().replace("Lion>", "Lion, Rmsprop>")
    (rules / "rules.h").write_text(text.replace("<tuple>", '<tuple>\n#include "rules/rmsprop.h"'))


def check() -> None:
    import numpy as np
    import optax
    from jax_offload._optimizers.rmsprop import rmsprop

    import jax_offload as jo

    results = []
    for tx in (rmsprop(0.01), optax.rmsprop(0.01)):
        params, *history = np.random.default_rng(0).standard_normal((11, 3000), np.float32)
        state = tx.init(params)
        for grads in history:
            params, state = jo.apply_gradients(tx, grads, state, params)
        results.append(params)
    np.testing.assert_allclose(*results, atol=1e-6)
    print("the walk-through's RMSProp follows optax")


if __name__ == "__main__":
    {"add": add, "check": check}[sys.argv[1]](*sys.argv[2:])
