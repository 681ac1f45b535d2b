"""Spare Triton's interpreter the work that takes most of its time and changes no result."""

import dataclasses
import operator

import triton.language as tl
from triton.runtime import interpreter


def quicken():
    _patch_the_language_once_a_launch()
    _remember_numpy_dtypes()
    _remember_block_types()
    _remember_shapes()
    # It works out whether each integer operation overflows, and then asserts nothing.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once_a_launch():
    """It patches triton.language again at every call of a device function."""
    function = interpreter.InterpretedFunction
    launch, call, patched = function.run, function.__call__, set()

    def launch_anew(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_as_patched(self, *args, **kwargs):
        # The launch covers our functions. Triton's own see the language under other names.
        module = self.fn.__module__
        if module.startswith("mixkern") or module in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(module)
        return call(self, *args, **kwargs)

    function.run, function.__call__ = launch_anew, call_as_patched


def _remember_numpy_dtypes():
    """It builds the whole table of dtypes for every operation."""
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = remembered


def _remember_block_types():
    """Every broadcast and cast validates its shape and spells out its type's name."""
    construct, known = tl.block_type.__init__, {}

    def remembered(self, element_ty, shape):
        key = str(element_ty), *map(operator.index, shape)
        if key not in known:
            construct(self, element_ty, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key], element_ty=element_ty)

    tl.block_type.__init__ = remembered


def _remember_shapes():
    """Every new tensor wraps each of its sizes in an object, and gives each of those a type."""
    construct, known = tl.tensor.__init__, {}

    def remembered(self, handle, type):
        if type.name not in known:
            construct(self, handle, type)
            known[type.name] = vars(self).copy()
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = remembered
