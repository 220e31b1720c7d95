"""What surrounds the training loop: flags, the ranks' start, reports and the output folder."""

from . import interrupt  # Before the slow imports.
from .bookkeeping import Run
from .evaluation import Metrics, evaluate
from .flags import Flags
from .launching import launch
from .parsing import read_flags
from .previewing import describe_plan
from .resuming import identify
