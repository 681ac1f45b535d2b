from unittest import mock

import pytest


@pytest.fixture
def short_spans():
    """Cut even short rows into pieces. Gives a spy on the launcher of their summaries."""
    from mixkern.ops.ssd.kernels import configs, forward

    with (
        mock.patch.object(configs, "MIN_SPAN", 128),
        mock.patch.object(forward, "summarise", wraps=forward.summarise) as spy,
    ):
        yield spy
