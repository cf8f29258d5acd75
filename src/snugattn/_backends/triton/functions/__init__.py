"""Turns a recorded score or mask function into Triton source, which the kernels call. ../jit.py compiles it.

| Module | Job |
| kernel_function.py | What a kernel is compiled for, and what it takes at run time |
| lowering.py | The graph of a function and its gradient, in operators that the kernels have |
| facts.py | What is known of each value: its range, and which axes it varies along |
| expressions.py | A line of source for each value |
| conditions.py | The same for conditions on queries and keys, which can be made much cheaper |
| source.py | Whole functions: the rule, the score, and the score's gradient |
"""
