"""The back ends. Each is a module that offers what `base.Backend` describes."""
