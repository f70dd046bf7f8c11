"""One tracker run across restarts. The adapters know where their frameworks start the trackers."""
