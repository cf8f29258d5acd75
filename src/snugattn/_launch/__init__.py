"""`snugattn run`: the process that waits for a program, and what each Python under it does as it starts."""
