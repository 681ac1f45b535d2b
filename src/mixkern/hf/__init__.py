"""Running transformers models on mixkern. Importing this makes "mixkern" a name that they know."""

from mixkern.hf.patching.registration import register

register()
