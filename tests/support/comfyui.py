"""A small program that starts, loads custom nodes and calls attention in the ways that ComfyUI does.

Its own attention functions compute nothing. Each returns its name, so a test sees which one a call reached.
"""

import textwrap

FILES = {
    "comfy/__init__.py": "",
    "comfy/cli_args.py": """
        import sys, types
        args = types.SimpleNamespace(choice="split", device="cpu")
        args.use_flash_attention = "--use-flash-attention" in sys.argv
        """,
    "comfy/model_management.py": """
        import torch
        from .cli_args import args
        def get_torch_device():
            return torch.device(args.device)
        """,
    "comfy/ldm/modules/attention.py": """
        import torch
        from comfy.cli_args import args
        if args.use_flash_attention:
            from flash_attn import flash_attn_func

        def wrap_attn(function):
            def wrapped(*arguments, **keywords):
                override = (keywords.get("transformer_options") or {}).get("optimized_attention_override")
                if override is None or "_inside_attn_wrapper" in keywords:
                    return function(*arguments, **keywords)
                return override(function, *arguments, _inside_attn_wrapper=True, **keywords)
            return wrapped

        for kind in "basic sub_quad split xformers pytorch flash sage".split():
            globals()[f"attention_{kind}"] = wrap_attn(lambda *_, kind=kind, **__: kind)
        optimized_attention = optimized_attention_masked = globals()[f"attention_{args.choice}"]

        def optimized_attention_for_device(device, mask=False, small_input=False):
            if small_input:
                return attention_pytorch if args.choice == "pytorch" else attention_basic
            return attention_sub_quad if device.type == "cpu" else optimized_attention
        """,
    "comfy/ldm/modules/diffusionmodules/model.py": """
        from comfy.cli_args import args
        for kind in ("normal", "xformers", "pytorch"):
            globals()[f"{kind}_attention"] = lambda q, k, v, kind=kind: kind
        def vae_attention():
            return globals().get(f"{args.choice}_attention", normal_attention)
        """,
    "comfy/models.py": """
        import copy
        from .ldm.modules.attention import optimized_attention, optimized_attention_masked
        from .ldm.modules.attention import optimized_attention_for_device
        from .ldm.modules.diffusionmodules.model import vae_attention

        class Model:
            def __init__(self, **options):
                self.model_options = {"transformer_options": options}
            def clone(self):
                return copy.deepcopy(self)
            def __call__(self, *arguments, **keywords):
                return optimized_attention(*arguments, **keywords, **self.model_options)
        """,
    "main.py": """
        import importlib.util, logging, pathlib, sys
        root = pathlib.Path(__file__).parent
        sys.path.insert(0, str(root))
        logging.basicConfig(level=logging.INFO, format="%(message)s")

        def load(name):
            [file] = root.glob(f"custom_nodes/*/{name}")
            spec = importlib.util.spec_from_file_location(str(file).replace(".", "_"), file)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module

        load("prestartup_script.py")
        assert "torch" not in sys.modules
        nodes = load("__init__.py").NODE_CLASS_MAPPINGS
        exec(sys.argv[1])
        """,
}


def write(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    (folder / "custom_nodes").mkdir()
    return folder
