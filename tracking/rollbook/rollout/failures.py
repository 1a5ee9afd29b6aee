from rollbook.rollout.loop import describe_failure as describe_failure
