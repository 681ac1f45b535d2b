"""`from_pretrained`: refuse what the config shows, account for every tensor, then load."""

from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel

from mixkern.hf.checkpoints import accounting, layouts, packed, source
from mixkern.hf.checkpoints.private import Names


def load(name: str, options: dict[str, Any]) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, not yet patched, and transformers' loading info."""
    try:
        return _load(name, source.resolve(name, options))
    except ValueError as error:
        raise ValueError(f"mixkern cannot load {name}: {error}") from error


def _load(name: str, origin: source.Source) -> tuple[PreTrainedModel, dict[str, Any]]:
    settings, options = origin.settings, origin.options
    method, layout = layouts.method_of(settings), layouts.choose(settings)
    asked = options.get("quantization_config")
    expand = (asked if isinstance(asked, dict) else vars(asked) if asked else {}).get("dequantize")
    ours = method in layouts.PACKED and (asked is None or bool(expand))
    keep = ours and not expand

    skeleton = origin.skeleton()
    layout.check_config(settings, skeleton, keep)
    if keep:
        packed.check_config(origin, skeleton)

    resize = bool(options.get("ignore_mismatched_sizes"))
    # A caller who asks for the loading info reads there what was absent.
    complete = not (resize or options.get("output_loading_info"))
    if (tensors := origin.fetch()) is not None:
        names = Names(skeleton, options.get("key_mapping"))
        account = accounting.settle(
            names,
            tensors,
            layout.join(settings, tensors),
            resize=resize,
            complete=complete,
            only_experts=method in layouts.LIBRARIES,
        )
        if ours:
            return packed.build(origin, names, account, keep)
        del tensors, account  # some files are held in memory whole

    options = options | origin.hub | {"force_download": False, "output_loading_info": True}
    model, info = AutoModelForCausalLM.from_pretrained(name, config=origin.config, **options)
    if settings:
        accounting.check_report(info, set(skeleton.state_dict()), complete)
    if layout is layouts.compressed:
        layouts.compressed.check_loaded(model)
    return model, info
