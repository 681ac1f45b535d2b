"""Running transformers models on mixkern. Importing this makes "mixkern" a name that they know."""

from mixkern._versions.transformers import replace_decoding_loop
from mixkern.hf.decoding.loop import decode
from mixkern.hf.patching.registration import register

register()
replace_decoding_loop(decode)
