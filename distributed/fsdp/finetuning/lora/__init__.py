"""LoRA and QLoRA, through peft. The names below are the way in, in the order of a run."""

# isort: off
from .flags import DEFAULTS, conflicts, flags_of_folder
from .files import base_of
from .opening import Settings, adapt, train_new_tokens
from .targets import describe
from .base import identify
from .files import files_of
from .exporting import export_of_checkpoint, merged, write_adapter
