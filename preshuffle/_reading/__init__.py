"""Finding shards and reading documents from them."""
