"""Other attention libraries as the benchmark's peers: flash-attn, FlashInfer, ffpa and two 8-bit ones."""
