"""The records that everything else passes around: episodes and runs."""
