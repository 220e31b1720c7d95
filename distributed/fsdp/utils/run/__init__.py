"""What surrounds the training loop: flags, the ranks' start, reports and the output folder."""

from . import _interrupt  # Before the slow imports.
from ._fsdp1 import shard_with_fsdp1
from .bookkeeping import open_output_folder
from .cpu import tune_for_cpu
from .flags import CausalFlags, Flags, SummaryFlags
from .launching import launch, use_device
from .metrics import Metrics, evaluate
from .parsing import flag, parse_command
from .plan import describe_sharding
from .resuming import find_checkpoint, identify, load_checkpoint
from .schedule import make_schedule, seed_dropout
from .settling import settle_flags_on_all_ranks
from .stopping import set_timeout
