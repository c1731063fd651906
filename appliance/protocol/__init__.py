"""The messages between processes, and the client that talks to the engines. No torch."""
