"""From text to data: scripts and traces."""
