"""Ways to put snugattn under code that does not know about it."""
