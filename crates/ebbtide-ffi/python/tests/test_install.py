"""What install() accepts and refuses. These tests need the built package, but no GPU."""

import ctypes

import ebbtide
import pytest
import torch


@pytest.fixture
def not_installed(monkeypatch):
    monkeypatch.setattr(ebbtide, "_plugin", None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)


def test_pytorch_names_ebbtide_as_its_allocator():
    assert torch.cuda.get_allocator_backend() == "ebbtide"


def test_a_second_install_must_have_the_same_settings():
    ebbtide.install(limit="4GiB")
    with pytest.raises(RuntimeError, match="already installed"):
        ebbtide.install(limit="5GiB")


def test_an_untested_pytorch_is_refused(not_installed, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.110.0")
    with pytest.raises(
        RuntimeError, match=r"tested with PyTorch 2\.11, .* and this is 2\.110\.0"
    ):
        ebbtide.install()


def test_a_plugin_built_for_another_pytorch_is_never_loaded(not_installed, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(RuntimeError, match=r"not built for PyTorch 2\.99\.0"):
        ebbtide.install(allow_untested_torch=True)


def test_installing_after_cuda_has_started_is_refused(not_installed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(RuntimeError, match="before the first use of CUDA"):
        ebbtide.install()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"limt": "1GiB"}, "limit"),
        ({"limit": "much"}, "much"),
        ({"limit": "1,2"}, "one setting"),
    ],
)
def test_a_bad_setting_is_named(not_installed, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ebbtide.install(**settings)


@pytest.mark.filterwarnings("error")
def test_a_size_with_no_unit_gets_a_warning(not_installed, monkeypatch):
    with pytest.raises(
        UserWarning, match='`pending_budget` is "64", which counts as bytes'
    ):
        ebbtide.install(pending_budget=64)
    monkeypatch.setenv("EBBTIDE_CONF", "headroom:512")
    with pytest.raises(UserWarning, match="as in 512MiB"):
        ebbtide.install()


def test_nccl_is_kept_from_registering_captured_buffers():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    assert getenv(b"NCCL_GRAPH_REGISTER") == b"0"


def test_stats_need_an_install(not_installed):
    with pytest.raises(RuntimeError, match=r"install\(\) first"):
        ebbtide.stats()


def test_a_negative_budget_is_refused():
    with pytest.raises(ValueError, match="not -1"):
        ebbtide.set_pending_budget(-1)
