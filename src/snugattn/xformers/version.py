__version__ = "0.0.36"  # the release whose interface this is. Clients compare it to choose their work-arounds
