"""Check that a message names a fix, and that the fix works."""

import pytest

import leafwise as lw


def refusal(call, advice):
    """The message with which `call` is refused. It must hold the text `advice`."""
    with pytest.raises(lw.LeafwiseError) as caught:
        call()
    assert advice in str(caught.value)
    return str(caught.value)


def follow(call, advice, bad, good):
    """What `call(good)` gives, once `call(bad)` has been refused with this advice."""
    refusal(lambda: call(bad), advice)
    return call(good)
