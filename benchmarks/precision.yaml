# The benchmark workloads under other FP8 settings than those of `release`. For an 80 GB GPU:
#   halfstep bench benchmarks/precision.yaml --out results
runs:
  - name: llama-1b-fp8-head
    recipe: bench-llama-1b
    overrides: [train.steps=4, precision.recipe=fp8-current, precision.head=true]
  - name: llama-1b-fp8-attention
    recipe: bench-llama-1b
    overrides: [train.steps=4, precision.recipe=fp8-current, precision.attention=true]
  - name: llama-1b-fp8-row
    recipe: bench-llama-1b
    overrides: [train.steps=4, precision.recipe=fp8-row]
  - name: llama-1b-fp8-block
    recipe: bench-llama-1b
    overrides: [train.steps=4, precision.recipe=fp8-block]
  - name: llama-8b-fp8-row
    recipe: bench-llama-8b
    overrides: [train.steps=4, precision.recipe=fp8-row]
  - name: llama-8b-fp8-block
    recipe: bench-llama-8b
    overrides: [train.steps=4, precision.recipe=fp8-block]
