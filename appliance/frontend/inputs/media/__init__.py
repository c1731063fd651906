"""Pictures, video and sound: from a request to the positions of a prompt."""
