"""Weight updates from trainers and from files: receiving, staging and committing them.

All of it runs in other threads than the engine's loop, which does only the commit itself.
"""
