"""The keywords of `patch`, as one value."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Options:
    fused_loss: bool = False
    fp8: bool = False
    norms: bool = True
    rotary: bool = True
    mlps: bool = True
    experts: bool = True
    lora: bool = True
    hyper_connections: bool = True
    graphs: bool = True
    fp8_cache: bool = False

    def __post_init__(self) -> None:
        for name in KEYWORDS:
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} is {value!r}; it needs to be True or False")


KEYWORDS = tuple(field.name for field in fields(Options))
