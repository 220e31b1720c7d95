from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedModel

from ..errors import UserError
from ..initialization import materializer
from ..models import architectures, open_tokenizer, opening
from ..run import cpu


def open_model(model_class: type[PreTrainedModel], args: Namespace) -> Any:
    empty = bool(args.from_scratch or args.dry_run)
    config, family = opening.read_config(args.model), model_class.config_class.model_type
    if config.model_type != family:
        raise UserError(
            f"{args.model} is a {config.model_type} model, but this script trains {family}. "
            "Pass another --model, or run that family's script."
        )
    # The caller's own class, which may be a subclass, in the place of an Auto class.
    auto = SimpleNamespace(
        __name__=_kind(model_class, config),
        from_pretrained=model_class.from_pretrained,
        from_config=model_class._from_config,  # What the Auto classes call.
    )
    model = opening.open_model(auto, args.model, getattr(args, "seed", 0), empty)
    args.max_length = opening.input_length(model.config, args.max_length)
    cpu.tune_kernels(model, args.device)
    return model


def _kind(model_class: type, config: Any) -> str | None:
    if model_class.__name__.endswith("ForMaskedLM") and not config.is_encoder_decoder:
        return "AutoModelForMaskedLM"
    return architectures.auto_class_name(config)
