"""What a run stores: its folder, its history of steps, its sample rows, and the check on resuming it."""
