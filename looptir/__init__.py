"""looptir: schedule a loop nest into a fast kernel."""
