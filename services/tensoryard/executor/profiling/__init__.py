"""What a run would cost, and profiles of real ones."""
