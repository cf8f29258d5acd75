"""A call's way in: the public functions, and autograd for eager calls."""
