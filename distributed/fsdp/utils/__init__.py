"""FSDP in pieces. Each file here needs only torch and safetensors, and works on any `nn.Module`.

The folders serve the training scripts: `data` makes batches, `models` is Hugging Face's side,
`run` has the flags, the output folder and the log, and `planner` serves --dry-run.
"""
