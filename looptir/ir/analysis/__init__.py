"""Questions about whole statements: accesses, regions and dependences."""
