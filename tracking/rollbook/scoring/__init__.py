"""Reading what a model wrote: annotating and rescoring episodes, and probing a reward."""
