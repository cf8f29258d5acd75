"""`snugattn report`: `worker` measures, `supervisor` outlives it, `contents` keeps what may be published."""
