from argparse import Namespace

from ..ranks import gather
from ..run import reporting, steps
from ..run.evaluation import Metrics
from ..run.steps import peak_memory


class Reporter(reporting.Reporter):
    def __init__(self, args: Namespace, step: int, last_step: int):
        switches = args.eval_only, args.tensorboard, args.profile
        super().__init__(args.output_dir, step, last_step, *switches, continues=step > 0)
        self._args = args

    def __call__(self, metrics: Metrics) -> None:
        args = self._args
        if metrics["event"] == "train":
            if args.track_memory:
                metrics["peak_memory_bytes"] = max(gather(peak_memory(args.device)))
            metrics |= steps.utilization(metrics, args.device, args.precision.compute)
        self.write(metrics)
        self.check()
