"""What a callable can read: finding it, guarding it, and rebuilding it around tracers."""
