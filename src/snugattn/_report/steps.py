"""The steps that the worker announces, so that a crash or a hang can be located. Each reads well after "while"."""

START = "starting"
OURS = "checking snugattn"
STOCK = "running PyTorch's own attention"
TIMING = "timing both"
EXIT = "exiting"
