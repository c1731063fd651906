"""Where new weights come from, and where they wait. All of it runs off the engine's loop."""
