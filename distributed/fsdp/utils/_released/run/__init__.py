from . import interrupt
from .bookkeeping import Run
from .parsing import read_flags
from .previewing import describe_plan
