"""Cards, and the builds of torch and Triton that run on them. Only `devices` needs torch."""
