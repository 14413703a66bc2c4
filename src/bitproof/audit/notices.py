"""Every warning of the audit, by its id. The ids are stable. The manual lists them."""

from typing import NamedTuple


class Notice(NamedTuple):
    text: str  # the report follows it with the names or the figures
    advice: str


WARNINGS = {
    "weights-never-move": Notice(
        "no watched step of this optimizer changed a weight",
        "check the learning rate. If a warm-up starts at zero, judge later steps",
    ),
    "idle-optimizer": Notice(
        "these optimizers get gradients, and took none of the watched steps",
        "call its `step`, or judge steps in which it runs. The audit waits 10 more steps for it",
    ),
    "untrained-module": Notice(
        "these modules get gradients, and are in no optimizer",
        "freeze a teacher or a reference. Give any other module an optimizer",
    ),
    "no-gradient": Notice(
        "these are trainable, and got no gradient in any watched step",
        "look for a `detach`, or for reentrant checkpointing on inputs that need no gradient",
    ),
    "two-optimizers": Notice(
        "two optimizers apply the same gradient to these",
        "give each weight to one",
    ),
    "new-optimizer": Notice(
        "a new optimizer takes over these parameters, without the old one's state",
        "build it once, or load the state",
    ),
    "rounded-updates": Notice(
        "most updates are rounded away, since the optimizer steps 16-bit weights and not "
        "float32 master weights",
        "keep float32 master weights, or round stochastically",
    ),
    "lost-updates": Notice(
        "over a tenth of all updates are rounded away",
        "keep float32 master weights, or raise the learning rate",
    ),
    "weights-cut": Notice(
        "updates are rounded away: these are cut to 16 bits between steps",
        "do not copy the model's weights back into their masters",
    ),
    "weights-changed": Notice(
        "the script changes these weights between the optimizer's steps",
        "nothing, if it clamps, averages or normalizes them on purpose",
    ),
    "state-changed": Notice(
        "the optimizer's state changes between its steps",
        "look for code that resets or converts it",
    ),
    "masked-gradient": Notice(
        "some elements of these gradients are set to zero before the step",
        "nothing, if that is your mask. Otherwise a part of the gradient never arrives",
    ),
    "dropped-gradient": Notice(
        "these gradients are dropped before the step",
        "freeze the weight instead, since weight decay and momentum may still move it",
    ),
    "discarded-passes": Notice(
        "backward passes are discarded before the step",
        "nothing for a GAN. Under accumulation, move `zero_grad`",
    ),
    "clipping-nothing": Notice(
        "clipping is given no gradient, as from a used-up generator",
        "pass a list, since a generator is used up after one call",
    ),
    "clipping-late": Notice(
        "gradients are clipped after the optimizer's step",
        "clip before the step",
    ),
    "range-loss": Notice(
        "underflow and saturation take over a tenth of a tensor of these layers",
        "use finer scales for that layer",
    ),
    "untied": Notice(
        "these began as one weight with another parameter, and are trained apart from it",
        "tie it again after converting or loading. Across pipeline stages, add up its two "
        "gradients",
    ),
    "local-sgd": Notice(
        "ranks train these apart, and then average them",
        "nothing, if that is your method",
    ),
    "empty-state": Notice(
        "an optimizer loaded a state dict that holds no state",
        "check what was saved",
    ),
    "state-not-loaded": Notice(
        "a checkpoint with an optimizer's state was read, and this one has none",
        "load it, unless this is a new fine-tuning",
    ),
    "schedule-restarts": Notice(
        "the optimizer's state was restored, and its schedule starts anew",
        "load the scheduler's state, unless this is a new phase",
    ),
    "scale-restarts": Notice(
        "the optimizer's state was restored, and the loss scale starts anew",
        "save the `GradScaler` too",
    ),
    "unsaved-state": Notice(
        "these optimizers step differently once they have loaded their own state dict",
        "keep its step count in `state`",
    ),
    "rate-ignored": Notice(
        "these optimizers take the same step at twice the learning rate",
        'have it read `group["lr"]`, or no schedule reaches it',
    ),
    "mean-of-means": Notice(
        "each micro-batch or rank averages over its own tokens, so tokens weigh differently",
        "divide sums by the step's count of tokens on all ranks",
    ),
    "summed-means": Notice(
        "means over tokens are added up, so the gradient is larger than a mean's by",
        "divide by their number, unless the rate allows for it",
    ),
    "divided-twice": Notice(
        "the loss seems to be divided twice, which makes the gradient smaller by",
        "remove your division if the framework has one. Nothing, if that is a weight of the loss",
    ),
    "short-sums": Notice(
        "a kernel adds up a weight's gradient in 16 bits, and is off by up to",
        "keep layer norms and embeddings in float32",
    ),
    "changed-gradient": Notice(
        "a gradient is changed or withheld where the forward pass changes nothing",
        "nothing, for a gradient reversal or a balance loss",
    ),
    "gradient-hook": Notice(
        "a weight here has a gradient hook, so its derivative is not checked",
        "nothing, if the hook is yours",
    ),
    "no-bitproof": Notice(
        "these interpreters have no bitproof, so their processes were not audited",
        "install bitproof into it",
    ),
    "other-node": Notice(
        "gradients and replicas are judged in the report of the node with rank 0",
        "read that node's report for gradients and replicas",
    ),
    "allowed": Notice(
        "these failed or were not judged, and --allow lets them pass",
        "nothing",
    ),
}
# They say how the audit was run, and nothing about the run, so `--strict` leaves them be.
INFORMATIVE = {"other-node", "allowed"}
