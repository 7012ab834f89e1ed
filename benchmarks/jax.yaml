# The JAX backend on the first workload of the suite `release`, in BF16 and in FP8. For an 80 GB GPU with FP8:
#   halfstep bench benchmarks/jax.yaml --out results
runs:
  - name: jax-bf16
    recipe: bench-llama-1b
    overrides: [train.steps=5, backend=jax]
  - name: jax-fp8
    recipe: bench-llama-1b
    overrides: [train.steps=5, backend=jax, precision.recipe=fp8-current]
