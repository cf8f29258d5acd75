"""The classes that `snugattn.masks` offers."""
