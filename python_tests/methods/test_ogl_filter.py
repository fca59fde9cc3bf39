import pytest
import torch
from safetensors.torch import load_file

from ogl_ext import run_search
from ogl_ext.errors import InputError


def supernet(folder, tiny_search, **arguments):
    run_search(out=folder, quiet=True, retrain=False, **tiny_search, **arguments)
    return load_file(folder / "supernet.safetensors")


def test_a_search_is_plain_sgd_until_the_filters_take_effect(tmp_path, tiny_search):
    plain = supernet(tmp_path / "plain", tiny_search, method="none")
    late, early = (
        supernet(tmp_path / text, tiny_search, method="ogl-filter", method_options=text)
        for text in ("refresh=100", "refresh=1")
    )
    torch.testing.assert_close(late, plain, rtol=0, atol=1e-3)
    assert max((early[name] - plain[name]).abs().max() for name in plain) > 1e-2


def test_a_bad_option_is_named(tmp_path, tiny_search):
    with pytest.raises(InputError, match="per-channel or shared"):
        supernet(tmp_path, tiny_search, method="ogl-filter", method_options="depthwise=no")
