"""FSDP in pieces. Each file here needs only torch and safetensors, and works on any `nn.Module`.

The folders serve the training scripts: `data` makes batches, `models` is Hugging Face's side,
`run` has the flags, the output folder and the reports, and `planner` serves --dry-run.
"""

from importlib.util import find_spec

if find_spec(f"{__name__}._released"):  # Earlier releases' names. A copy can do without them.
    from . import _released
