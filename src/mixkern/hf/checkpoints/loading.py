"""`from_pretrained`: refuse what the config shows, account for every tensor, then load."""

from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from mixkern._versions.transformers import Names, forget_renamings, split_experts
from mixkern.hf.checkpoints import accounting, layouts, lora, packed, source


def load(
    name: str, options: dict[str, Any], dense: bool = False
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, not yet patched, and transformers' loading info.

    With `dense`, quantized linear layers stay packed, as experts do.
    """
    try:
        origin = source.resolve(name, options)
        model, info = _load(name, origin, dense)
        if origin.adapter:
            lora.check_placed(model)
    except ValueError as error:
        raise ValueError(f"mixkern cannot load {name}: {error}") from error
    return model, info


def _load(name: str, origin: source.Source, dense: bool) -> tuple[PreTrainedModel, dict[str, Any]]:
    settings, options = origin.settings, origin.options
    skeleton = origin.skeleton()
    method, layout = layouts.method_of(settings), layouts.choose(settings, skeleton)
    ours = layout in layouts.PACKED
    keep = ours and not _asks_to_expand(options.get("quantization_config") or {}, method)

    if layout is layouts.compressed_library:
        split_experts(skeleton, "compressed-tensors")
    layout.check_config(settings, skeleton, keep)
    if keep:
        packed.check_config(origin, skeleton, dense)

    resize = bool(options.get("ignore_mismatched_sizes"))
    # A caller who asks for the loading info reads there what was absent.
    complete = not (resize or options.get("output_loading_info"))
    if (tensors := origin.fetch()) is not None:
        names = Names(skeleton, options.get("key_mapping"))
        if ours and not any(getattr(x, "is_transposed", False) for x in skeleton.modules()):
            names.take_single_experts()
        account = accounting.settle(
            names,
            tensors,
            layout.join(settings, tensors),
            resize=resize,
            complete=complete,
            only_experts=method in layouts.LIBRARIES,
        )
        if ours:
            return packed.build(origin, names, account, keep, keep and dense)
        del tensors, account  # some files are held in memory whole

    options = options | origin.hub | {"force_download": False, "output_loading_info": True}
    loader = source.auto_class(origin.config)
    model, info = loader.from_pretrained(name, config=origin.config, **options)
    if settings:
        accounting.check_report(info, set(skeleton.state_dict()), complete)
    if layout is layouts.compressed_library:
        layouts.compressed_library.check_loaded(model)
    if origin.renamed:  # it is saved with transformers' config, and so needs transformers' names
        forget_renamings(model, origin.renamed)
        if model.generation_config.eos_token_id is None and "generation_config" not in options:
            model.generation_config = GenerationConfig.from_model_config(model.config)
    return model, info


def _asks_to_expand(asked: Any, method: str | None) -> bool:
    asked = asked if isinstance(asked, dict) else vars(asked)
    if "quant_method" in asked and (other := layouts.method_of(asked)) != method:
        raise ValueError(f"its weights are in {method}, and quantization_config is for {other}")
    return bool(asked.get("dequantize")) or asked.get("run_compressed") is False
