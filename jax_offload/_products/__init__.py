"""Matrix products in other forms than XLA gives them.

`weights` finds a step's products of weights with activations, and their gradients. `matmuls`
replaces those that the user chose with the two primitives of `float8`, before any scheduling.
It also replaces every ragged product with the primitive of `grouped`. `picks` replaces the scatter
in a cross entropy's gradient, and `row_sums` that in an embedding's.
"""
