"""The private API of `transformers serve`, from 5.27 on."""

from collections.abc import Callable
from typing import Any

from transformers.cli.serving.model_manager import ModelLoader, parse_model_id


class LoaderWith(ModelLoader):
    """A stock loader's settings, with another `from_pretrained`.

    Its `trust_remote_code` serves only the config and the tokenizer.
    """

    def __init__(self, stock: ModelLoader, from_pretrained: Callable[..., Any]) -> None:
        self.__dict__.update(vars(stock))
        self.from_pretrained = from_pretrained

    def _load_model(self, model_id: str, **_: Any) -> Any:
        name, revision, gguf_file = parse_model_id(model_id)
        optional = {"gguf_file": gguf_file, "quantization_config": self.get_quantization_config()}
        return self.from_pretrained(
            name,
            revision=revision,
            dtype=self.dtype,
            device_map=self.device,
            **{key: value for key, value in optional.items() if value is not None},
        )
