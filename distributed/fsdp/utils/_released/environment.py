from ..errors import UserError
from ..initialization import derive_seed
from ..ranks import gather, host_group, local_rank, local_ranks, make_mesh, say, together
from ..run.launching import launch
from .run.launching import select_device
