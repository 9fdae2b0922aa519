"""Megatron's format: tokens back to back in P.bin, and where each sequence lies in P.idx."""
