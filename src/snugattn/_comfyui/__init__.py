"""ComfyUI's custom node. `files` writes it, and the written files only find this package and call into it.

They outlive upgrades, so `startup.start` and the two mappings in `node` keep their names and arguments.
"""

import logging

ATTENTION_MODULE = "comfy.ldm.modules.attention"

log = logging.getLogger("snugattn.comfyui")
