"""What `snugattn.distributed` is made of."""
