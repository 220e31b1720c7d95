"""The tutorial's look at a shard prints what the tutorial says that it prints."""

import re

from harness import SOURCE, attempt_on_ranks, run_file


def test_the_tutorial_s_shards_print_the_quoted_output(tmp_path):
    text = (SOURCE / "README.md").read_text()
    blocks = r"```python\n(# shards\.py\n.*?)```.*?```text\n(.*?)```"
    code, quoted = re.search(blocks, text, re.DOTALL).groups()
    (tmp_path / "shards.py").write_text(code)
    assert attempt_on_ranks(2, run_file, tmp_path / "shards.py").ok().logs == [quoted, ""]
