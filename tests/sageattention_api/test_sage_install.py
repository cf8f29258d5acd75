"""The name under which SageAttention is served, the probes by which clients look for it, and diffusers' back ends."""

import inspect

import pytest

import snugattn
from snugattn.sageattention import core

from support.children import run_code
from support.drop_ins import assert_same_by_either_name, installed_for_a_test


def test_the_probes_pass_without_torch(tmp_path):
    (tmp_path / "sageattention.py").write_text("raise OSError('undefined symbol')")
    code = """
    import sys, warnings, snugattn
    from importlib.metadata import packages_distributions, version

    warnings.simplefilter("error")
    snugattn.sageattention.install()
    import sageattention
    assert sageattention is snugattn.sageattention
    assert sageattention.__version__ == version("SageAttention") >= "2.1.1"
    assert packages_distributions()["sageattention"] == ["sageattention"]
    assert "torch" not in sys.modules
    """
    run_code(code, PYTHONPATH=tmp_path)


@pytest.fixture
def installed(monkeypatch):
    yield from installed_for_a_test(monkeypatch, ["sageattention"], snugattn.sageattention.install)


@pytest.mark.usefixtures("installed")
def test_every_module_is_the_same_by_either_name_and_the_inner_kernels_are_missing():
    assert "snugattn.sageattention.core" in assert_same_by_either_name(snugattn.sageattention)
    with pytest.raises(ModuleNotFoundError):
        import sageattention.sm89_compile  # noqa: F401
    with pytest.raises(ImportError, match="per_channel_fp8"):
        from sageattention.core import per_channel_fp8  # noqa: F401


CUDA = "q k v tensor_layout is_causal qk_quant_gran sm_scale pv_accum_dtype smooth_k"
PARAMETERS = {
    core.sageattn: "q k v tensor_layout is_causal sm_scale return_lse",
    core.sageattn_qk_int8_pv_fp16_triton: "q k v tensor_layout quantization_backend is_causal attn_mask sm_scale "
    "smooth_k return_lse",
    core.sageattn_qk_int8_pv_fp16_cuda: f"{CUDA} smooth_v return_lse",
    core.sageattn_qk_int8_pv_fp8_cuda: f"{CUDA} smooth_v return_lse",
    core.sageattn_qk_int8_pv_fp8_cuda_sm90: f"{CUDA} return_lse",
    core.sageattn_varlen: "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k is_causal sm_scale smooth_k",
}


def test_clients_can_pass_by_position_and_comfyui_finds_the_mask():
    assert {function: " ".join(inspect.getfullargspec(function).args) for function in PARAMETERS} == PARAMETERS
    assert all("attn_mask" in inspect.signature(function).parameters for function in PARAMETERS)


def test_diffusers_sage_back_ends():
    pytest.importorskip("diffusers")
    run_code("""
        import re, snugattn, torch
        snugattn.sageattention.install()
        from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend, dispatch_attention_fn
        from support.sites import served

        inputs, padding = torch.randn(3, 2, 9, 4, 8), torch.arange(9) < torch.tensor([[9], [5]])
        names = [x.value for x in AttentionBackendName if re.fullmatch("_?sage(?!.*hub).*", x.value)]
        assert len(names) >= 6
        for name in names:
            options = {"attn_mask": padding} if name == "sage_varlen" else {"is_causal": True, "scale": 0.3}
            with attention_backend("native"):
                expected = dispatch_attention_fn(*inputs, **options)
            with attention_backend(name), served() as calls:
                torch.testing.assert_close(dispatch_attention_fn(*inputs, **options), expected)
            assert calls.total() == 1, name
    """)
