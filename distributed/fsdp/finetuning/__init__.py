"""The library under the three training scripts. It stands on the pieces in `utils/`.

`data` makes batches, `models` is Hugging Face's side, `run` has the flags, the output folder and
the log, and `planner` serves --dry-run.
"""
