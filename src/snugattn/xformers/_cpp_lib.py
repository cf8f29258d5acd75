def _register_extensions() -> None:
    """unsloth calls this to see whether xformers' compiled code loads. There is none here to load."""
