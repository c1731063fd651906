"""Images, video and audio: from a request's URLs and bytes to positions in its prompt."""
