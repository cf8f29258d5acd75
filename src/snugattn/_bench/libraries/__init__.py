"""Other attention libraries as the benchmark's peers: flash-attn, FlashInfer and ffpa."""
