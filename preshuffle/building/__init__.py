"""The steps of a build as plain functions, and the scratch files between them."""
