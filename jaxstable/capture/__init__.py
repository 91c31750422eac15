"""What a callable can read and change: finding it, watching it, and building it again around other values."""
