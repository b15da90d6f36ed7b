"""Every refusal says what was needed, what there is, and what to change."""


class KVOffloadError(RuntimeError):
    """The cache cannot do what was asked of it."""


class BudgetError(KVOffloadError):
    """The KV does not fit in the budget, the capacity or the machine."""


class UnsupportedModelError(KVOffloadError):
    """The model uses its cache in a way that kvoffload cannot reproduce exactly."""


def other_batch(held: int, given: int) -> KVOffloadError:
    return KVOffloadError(
        f"The cache holds a batch of {held} and was given a batch of {given}. Call reset() first, or "
        "batch_repeat_interleave() or batch_select_indices() to change its rows."
    )


def over_capacity(length: int, capacity: int) -> BudgetError:
    return BudgetError(
        f"This step needs room for {length:,} tokens, but max_cache_len={capacity}. Raise it, or leave it out "
        "for a cache that grows."
    )
