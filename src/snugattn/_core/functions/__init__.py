"""Score and mask functions, in the three forms that they pass through.

| Form | Made | Is |
| The caller's Python | | Called once in every call, on stand-ins, by recorder.py. So nothing about it can go stale |
| A recording | At every call | The text of the torch calls that it made, which `tiled` repeats; see recording.py |
| An ATen graph | Once for each text | What PyTorch's dispatcher and autograd make of those calls; see aten_graph.py |
"""
