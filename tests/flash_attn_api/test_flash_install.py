"""The names under which flash-attn is served, the probes by which clients look for it, and its signatures."""

import importlib
import inspect

import pytest

import snugattn
from snugattn.flash_attn import flash_attn_interface as two
from snugattn.flash_attn._v3 import flash_attn_interface as three

from support.children import run_code
from support.drop_ins import assert_same_by_either_name, installed_for_a_test


def test_the_probes_pass_without_torch_and_version_3_waits_to_be_asked_for(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise OSError('undefined symbol')")
    code = """
    import sys, warnings, snugattn
    from importlib.metadata import packages_distributions, version
    from importlib.util import find_spec

    warnings.simplefilter("error")
    assert find_spec("flash_attn").origin.endswith("flash_attn.py")
    snugattn.flash_attn.install()
    import flash_attn
    assert flash_attn is snugattn.flash_attn and find_spec("flash_attn")
    assert flash_attn.__version__ == version("flash_attn") == version("Flash-Attn") >= "2.7.0"
    assert not (find_spec("flash_attn_interface") or find_spec("flash_attn_3") or find_spec("flash_attn.cute"))
    snugattn.flash_attn.install_3()
    import flash_attn_3
    assert find_spec("flash_attn_interface") and version("flash-attn-3") == flash_attn_3.__version__ == "3.0.0"
    owners = packages_distributions()
    assert (owners["flash_attn"], owners["flash_attn_interface"]) == (["flash_attn"], ["flash_attn_3"])
    assert "torch" not in sys.modules
    """
    run_code(code, PYTHONPATH=tmp_path)


def test_a_real_xformers_does_not_find_it(tmp_path):
    """It would take flash-attn's compiled module, or fail to import. Without flash-attn it uses PyTorch's kernels."""
    (tmp_path / "xformers/ops/fmha").mkdir(parents=True)
    (tmp_path / "xformers/ops/fmha/flash.py").write_text(
        "from importlib.util import *; FOUND = find_spec('flash_attn')"
    )
    code = """
    import sys, snugattn
    snugattn.flash_attn.install()
    for _ in range(2):  # before flash_attn has been imported, and after
        import xformers.ops.fmha.flash
        assert sys.modules.pop("xformers.ops.fmha.flash").FOUND is None
        import flash_attn
        assert flash_attn is snugattn.flash_attn
    """
    run_code(code, PYTHONPATH=tmp_path)


@pytest.fixture
def installed(monkeypatch):
    libraries = "flash_attn", "flash_attn_interface", "flash_attn_3"
    yield from installed_for_a_test(monkeypatch, libraries, snugattn.flash_attn.install, snugattn.flash_attn.install_3)


@pytest.mark.usefixtures("installed")
def test_every_module_is_the_same_by_either_name():
    assert "snugattn.flash_attn.ops.triton.rotary" in assert_same_by_either_name(snugattn.flash_attn)
    for name in ("flash_attn_interface", "flash_attn_3.flash_attn_interface"):
        assert importlib.import_module(name) is three
    assert snugattn.flash_attn.flash_attn_with_kvcache is two.flash_attn_with_kvcache


@pytest.mark.usefixtures("installed")
def test_what_is_missing_fails_as_clients_expect():
    with pytest.raises(ModuleNotFoundError):
        import flash_attn.modules.mha  # noqa: F401
    with pytest.raises(ImportError, match="flash_attn_unpadded_func"):
        from flash_attn import flash_attn_unpadded_func  # noqa: F401


TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
FOUR = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
PASS = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
SAVED = "dout q k v out softmax_lse dq dk dv"
SCALES = "q_descale k_descale v_descale"
TAIL_3 = (
    f"softmax_scale causal qv {SCALES} window_size attention_chunk softcap num_splits pack_gqa deterministic sm_margin "
    "return_attn_probs"
)
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
PARAMETERS = {
    two.flash_attn_func: f"q k v {TAIL}",
    two.flash_attn_kvpacked_func: f"q kv {TAIL}",
    two.flash_attn_qkvpacked_func: f"qkv {TAIL}",
    two.flash_attn_varlen_func: f"q k v {FOUR} {TAIL} block_table",
    two.flash_attn_varlen_kvpacked_func: f"q kv {FOUR} {TAIL}",
    two.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {TAIL}",
    two.flash_attn_with_kvcache: f"q k_cache v_cache k v {CACHE} block_table softmax_scale causal window_size softcap "
    "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    two._flash_attn_forward: f"q k v {PASS} return_softmax",
    two._flash_attn_backward: f"{SAVED} {PASS} deterministic rng_state",
    two._flash_attn_varlen_forward: f"q k v {FOUR} {PASS} return_softmax block_table leftpad_k seqused_k zero_tensors",
    two._flash_attn_varlen_backward: f"{SAVED} {FOUR} {PASS} deterministic rng_state zero_tensors",
    three.flash_attn_func: f"q k v {TAIL_3}",
    three.flash_attn_varlen_func: f"q k v {FOUR} seqused_q seqused_k {TAIL_3}",
    three.flash_attn_with_kvcache: f"q k_cache v_cache k v qv {CACHE} page_table cu_seqlens_q cu_seqlens_k_new "
    f"max_seqlen_q rotary_seqlens {SCALES} softmax_scale causal window_size attention_chunk softcap rotary_interleaved "
    "scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
}


def test_clients_can_pass_by_position_and_look_for_names():
    assert {function: " ".join(inspect.getfullargspec(function).args) for function in PARAMETERS} == PARAMETERS
