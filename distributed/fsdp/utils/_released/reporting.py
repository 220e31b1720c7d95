from argparse import Namespace

from ..ranks import gather
from ..run import reporting
from ..run.metrics import Metrics, peak_memory, utilization


class Reporter(reporting.Reporter):
    def __init__(self, args: Namespace, step: int, last_step: int):
        super().__init__(
            args.output_dir,
            step,
            last_step,
            eval_only=args.eval_only,
            tensorboard=args.tensorboard,
            profile=args.profile,
            continues=step > 0,
        )
        self._args = args

    def __call__(self, metrics: Metrics) -> None:
        args = self._args
        if metrics["event"] == "train":
            if args.track_memory:
                metrics["peak_memory_bytes"] = max(gather(peak_memory(args.device)))
            metrics |= utilization(metrics, args.device, args.precision.compute)
        self.write(metrics)
        self.check()
