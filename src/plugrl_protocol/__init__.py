"""What the client and the server agree on: messages, their encodings and their order."""
