"""The records that everything else passes around: episodes, runs, annotations and frames."""
