"""Every warning of the audit, by its id. The ids are stable, and docs/audit.md explains each."""

WARNINGS = {
    "weights-never-move": "no watched step of this optimizer changed a weight",
    "idle-optimizer": "these optimizers get gradients, and took none of the watched steps",
    "untrained-module": "these modules get gradients, and are in no optimizer",
    "no-gradient": "these are trainable, and got no gradient in any watched step",
    "two-optimizers": "two optimizers apply the same gradient to these",
    "new-optimizer": "a new optimizer takes over these parameters, without the old one's state",
    "rounded-updates": "most updates are rounded away, since the optimizer steps 16-bit weights "
    "and not float32 master weights",
    "lost-updates": "over a tenth of all updates are rounded away",
    "weights-cut": "updates are rounded away: these are cut to 16 bits between steps",
    "weights-changed": "the script changes these weights between the optimizer's steps",
    "state-changed": "the optimizer's state changes between its steps",
    "masked-gradient": "some elements of these gradients are set to zero before the step",
    "dropped-gradient": "these gradients are dropped before the step",
    "discarded-passes": "backward passes are discarded before the step",
    "clipping-nothing": "clipping is given no gradient, as from a used-up generator",
    "clipping-late": "gradients are clipped after the optimizer's step",
    "range-loss": "underflow and saturation take over a tenth of a tensor of these layers",
    "untied": "these began as one weight with another parameter, and are trained apart from it",
    "local-sgd": "ranks train these apart, and then average them",
    "empty-state": "an optimizer loaded a state dict that holds no state",
    "state-not-loaded": "a checkpoint with an optimizer's state was read, and this one has none",
    "schedule-restarts": "the optimizer's state was restored, and its schedule starts anew",
    "scale-restarts": "the optimizer's state was restored, and the loss scale starts anew",
    "unsaved-state": "these optimizers step differently once they have loaded their own state dict",
    "rate-ignored": "these optimizers take the same step at twice the learning rate",
    "mean-of-means": "each micro-batch or rank averages over its own tokens, so tokens weigh "
    "differently",
    "summed-means": "means over tokens are added up, so the gradient is larger than a mean's by",
    "divided-twice": "the loss seems to be divided twice, which makes the gradient smaller by",
    "short-sums": "a kernel adds up a weight's gradient in 16 bits, and is off by up to",
    "changed-gradient": "a gradient is changed or withheld where the forward pass changes nothing",
    "gradient-hook": "a weight here has a gradient hook, so its derivative is not checked",
    "no-bitproof": "these interpreters have no bitproof, so their processes were not audited",
    "other-node": "gradients and replicas are judged in the report of the node with rank 0",
    "allowed": "these failed or were not judged, and --allow lets them pass",
}
# They say how the audit was run, and nothing about the run, so `--strict` leaves them be.
INFORMATIVE = {"other-node", "allowed"}
