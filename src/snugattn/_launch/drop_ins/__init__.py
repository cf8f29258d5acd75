"""Which libraries `snugattn run` takes the place of, and what becomes of an installed copy.

`catalog` lists them, `choices` reads the command line, and `provider` acts on that in each Python under the run.
"""
