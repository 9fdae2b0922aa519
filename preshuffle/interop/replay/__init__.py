"""Makes a dataset of the rows that GPT-NeoX draws from a .bin/.idx corpus."""
