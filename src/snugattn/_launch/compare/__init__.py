"""`snugattn run --compare`: estimates, from the program's own calls, what attention takes and what snugattn saves.

In each process `hooks` shows every call to the `observer`, which sorts it into a kind (`calls`), has a few of each kind
timed beside PyTorch's attention (`timing`), and keeps the figures in a file (`records`). The `report` reads those.
"""

VARIABLE = "_SNUGATTN_COMPARE"  # not empty under the option
RECORD_PREFIX = "compare-"  # of the records' names in the run's folder
