"""What any command needs to run: tasks, the exchange, the pool, and the way to publish."""
