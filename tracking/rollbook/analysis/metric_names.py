"""What each trainer calls the metrics that every RL training has.

The standard names are TRL's. A log keeps its own names, and gains the standard ones beside them.
"""

from collections.abc import Iterable, Mapping

REWARD = "reward"
LENGTH = "completions/mean_length"
"""The mean length of a completion, in tokens."""
TRUNCATION = "completions/clipped_ratio"
"""The share of completions that were cut off at the token limit."""
ENTROPY = "entropy"
KL = "kl"
"""The KL divergence from the reference model, and not from the policy before the update."""
GRAD_NORM = "grad_norm"
NO_SIGNAL = "frac_reward_zero_std"
"""The share of groups whose rollouts all have the same reward."""
LOSS = "loss"
LEARNING_RATE = "learning_rate"

_MIXED_GROUPS = "env/all/by_group/frac_mixed"

# Where a log has several of a metric's names, the first one counts.
TRAINER_NAMES: dict[str, tuple[str, ...]] = {
    REWARD: (
        "critic/score/mean",  # verl, before any KL penalty
        "env/all/reward/total",  # Tinker
        "rollout/raw_reward",  # slime
    ),
    LENGTH: (
        "completion_length",  # older TRL
        "response_length/mean",  # verl
        "env/all/ac_tokens_per_turn",  # Tinker
        "rollout/response_len/mean",  # slime
        "rollout/response_lengths",  # slime
        "mean_gen_tokens_per_sample",  # NeMo-RL
        "response_length",  # OpenRLHF
    ),
    TRUNCATION: (
        "response_length/clip_ratio",  # verl
        "rollout/truncated_ratio",  # slime
        "rollout/truncated",  # slime
        "truncation_rate",  # NeMo-RL
        "response_clip_ratio",  # OpenRLHF
    ),
    ENTROPY: (
        "actor/entropy",  # verl
        "actor/entropy_loss",  # older verl
        "optim/entropy",  # Tinker
        "entropy_loss",  # slime and OpenRLHF
        "approx_entropy",  # NeMo-RL
    ),
    KL: (
        "actor/kl_loss",  # verl, with the KL in the loss
        "actor/reward_kl_penalty",  # verl, with the KL in the reward
        "critic/kl",  # older verl
        "kl_policy_base",  # Tinker
        "kl_loss",  # slime
        "kl_penalty",  # NeMo-RL
    ),
    GRAD_NORM: (
        "actor/grad_norm",  # verl
        "actor_grad_norm",  # OpenRLHF
    ),
    NO_SIGNAL: (_MIXED_GROUPS,),  # Tinker, which logs the other groups' share
    LOSS: (
        "actor/pg_loss",  # verl
        "policy_loss",  # OpenRLHF
    ),
    LEARNING_RATE: (
        "actor/lr",  # verl
        "optim/lr",  # Tinker
        "actor_lr",  # OpenRLHF
        "lr",  # NeMo-RL
    ),
}

MISMATCH_LIMITS: dict[str, float | None] = {
    "training/rollout_probs_diff_mean": 0.01,  # verl: the mean of |p - q|
    "token_mult_prob_error": 1.05,  # NeMo-RL: the mean of exp |log p - log q|
    "sampling/sampling_logp_difference/mean": None,  # TRL: the mean of |log p - log q|
    "train_rollout_logprob_abs_diff": None,  # slime: the same
    "optim/kl_sample_train_v1": None,  # Tinker: the mean of log p - log q
    "vllm_kl": None,  # OpenRLHF: the same
}
"""Metrics of how far the sampler's token probabilities p are from the trainer's q, each with the
limit that its trainer publishes, if any. Their units differ, so they share no standard name."""

# slime, NeMo-RL and the exports of Weights & Biases put this before a training's metrics.
_PREFIX = "train/"


def find_name(standard: str, logged: Mapping[str, object]) -> str | None:
    """The name under which a log has a standard metric, or None if it has no such metric."""
    for name in (standard, *TRAINER_NAMES[standard]):
        for spelling in (name, _PREFIX + name):
            if logged.get(spelling) is not None:
                return spelling
    return None


def standard_metrics(logged: Mapping[str, float | None]) -> dict[str, float]:
    """The metrics of one step under their standard names, whichever trainer logged them."""
    found = {}
    for standard in TRAINER_NAMES:
        name = find_name(standard, logged)
        if name and (value := logged[name]) is not None:
            found[standard] = 1 - value if name == _MIXED_GROUPS else value
    return found


def mismatch_metric(names: Iterable[str]) -> tuple[str, float | None] | None:
    """A log's metric of the sampler's mismatch with its published limit, or None if it has none."""
    for name in names:
        if (own := name.removeprefix(_PREFIX)) in MISMATCH_LIMITS:
            return name, MISMATCH_LIMITS[own]
    return None
