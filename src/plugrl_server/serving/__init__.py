"""From sockets to batches of requests and of finished transitions."""
