"""What starts the ranks and hears their reports: Ray Train, or any process group."""
